"""Helpers that know nothing of models: the operating system, and users' text and JSON files."""
