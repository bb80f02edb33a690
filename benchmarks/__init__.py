"""Benchmarks. `make bench` and `make bench-peers` run them; docs/benchmarks.md has the method and the figures."""
