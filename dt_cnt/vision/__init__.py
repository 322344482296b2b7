"""The vision benchmarks: their data, networks and task."""
