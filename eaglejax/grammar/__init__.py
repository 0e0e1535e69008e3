"""Structured output: token masks from a JSON schema, regex or grammar, computed by llguidance.

A grammar is untrusted, so each runs in a process of its own. `client` is the engine's side of that,
and `worker` the other.
"""
