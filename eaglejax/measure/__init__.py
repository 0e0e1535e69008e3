"""Benchmarks and head checks."""
