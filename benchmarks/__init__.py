"""Benchmarks. docs/performance.md says how to run them and what they measure."""
