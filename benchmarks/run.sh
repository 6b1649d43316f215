#!/usr/bin/env bash
# Sets up .venv with the peers, and runs the benchmarks. See --help for the suites.
set -euo pipefail
source "$(dirname "$0")/../scripts/environment.sh"
use_environment requirements-dev.txt
use_environment benchmarks/requirements.txt
cd "$root"
# lleaves needs an older llvmlite than Numba does.
uv venv --quiet --allow-existing --python .venv/bin/python benchmarks/.work/lleaves
uv pip install --quiet --python benchmarks/.work/lleaves lleaves==1.3.0 llvmlite==0.44.0
exec python -m benchmarks "$@"
