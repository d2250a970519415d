"""Each workload, run for this toolkit and for its peer. See docs/benchmarks.md."""
