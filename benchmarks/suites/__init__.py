"""A module per suite, each with `run(wanted)`, which yields a Comparison per wanted case name."""
