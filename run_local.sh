#!/usr/bin/env bash
# Sets up .venv. With arguments this is `scorebeam score`; without, it scores the bundled example.
set -euo pipefail
source "$(dirname "$0")/scripts/environment.sh"
use_environment requirements.txt
[ $# -eq 0 ] || exec scorebeam score "$@"

cd "$root"
set -x
scorebeam score --model trees=examples/churn/trees.json --model net=examples/churn/estimator \
  --input examples/churn/customers.csv --key customer_id --forward plan \
  --outputs trees/prediction,net/logistic --output out/churn --format csv --overwrite
head -n 6 out/churn/part-00000-*.csv
