"""Timings, accuracy and fault drills. `python -m benchmarks --help` lists them."""
