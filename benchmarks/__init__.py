"""Times scorebeam beside its peers. Run `benchmarks/run.sh`."""

import os

# No peer may look for a metadata server or report its use.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)
# Every program starts from compiled modules, as it does after `pip install`.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
