#!/usr/bin/env bash
# Sets up .venv with the peers, and runs the benchmarks. See --help for the suites.
set -euo pipefail
source "$(dirname "$0")/../scripts/environment.sh"
use_environment requirements-dev.txt
use_environment benchmarks/requirements.txt
cd "$root"
exec python -m benchmarks "$@"
