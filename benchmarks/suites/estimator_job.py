"""The whole job with a DNNClassifier export, with start-up subtracted.

scorebeam writes all seven outputs; the peers write the key and one.
"""

from collections.abc import Callable, Iterator

from benchmarks import data
from benchmarks.measure import Comparison
from benchmarks.programs import peer, score, steady_rate

ROWS = 3_000_000
CASES = {
    "TFRecord, CPU per row": (
        "tfrecord",
        "cpu",
        "tfx_run_inference",
        "tfx-bsl's RunInference",
        250_000,
        7,
    ),
    "Parquet, CPU per row": (
        "parquet",
        "cpu",
        "signature_loop",
        "loop over the signature",
        1_000_000,
        2,
    ),
    "Parquet, wall time": (
        "parquet",
        "wall",
        "signature_loop",
        "loop over the signature",
        1_000_000,
        2,
    ),
}


def run(wanted: Callable[[str], bool]) -> Iterator[Comparison]:
    return (compare(case, *details) for case, details in CASES.items() if wanted(case))


def compare(
    case: str, format: str, clock: str, program: str, name: str, peer_rows: int, target: float
) -> Comparison:
    export = data.dnn_export()
    ours = steady_rate(lambda rows: score(export, data.customer_rows(format, rows)), ROWS, clock)
    theirs = steady_rate(
        lambda rows: peer(program, export, data.customer_rows(format, rows)), peer_rows, clock
    )
    return Comparison(
        case, ours, {name: theirs}, "rows/CPU s" if clock == "cpu" else "rows/s", target
    )
