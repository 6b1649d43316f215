"""`scorebeam evaluate`. Nothing is imported here, since `--help` reads this package's settings."""
