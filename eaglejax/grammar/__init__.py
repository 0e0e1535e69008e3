"""Structured output. A grammar is a stranger's program, so each runs in a process of its own."""
