"""Times scorebeam beside its peers. Run `benchmarks/run.sh`."""
