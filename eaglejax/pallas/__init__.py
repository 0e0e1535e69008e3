"""Paged tree attention, and products by packed weights: for each, several back ends."""
