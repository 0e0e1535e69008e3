"""Plumbing that knows nothing of models: the operating system, and users' text and JSON files."""
