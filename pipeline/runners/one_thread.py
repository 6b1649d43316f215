"""Imported first by a worker process that has one core to itself, and by nothing else.

Each library would otherwise start a thread for every core of the machine, in every process.
"""

import os

import pyarrow as pa

for _variable in (
    "OMP_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
):
    os.environ.setdefault(_variable, "1")
pa.set_cpu_count(1)
