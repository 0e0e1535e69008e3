"""Paged tree attention: one entry point, several back ends."""
