"""Requests, their scheduling, and the `LLM` that runs them."""
