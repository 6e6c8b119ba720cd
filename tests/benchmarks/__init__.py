"""Benchmarks, not tests. docs/performance.md gives the commands."""
