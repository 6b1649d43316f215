"""What people would run instead, each a program of its own: `python -m benchmarks.peers.NAME`."""
