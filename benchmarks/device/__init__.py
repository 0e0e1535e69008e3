"""Checks and benchmarks for a TPU or GPU. `make accelerator-check` runs them all."""
