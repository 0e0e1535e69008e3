"""Drafters, which propose the tokens that the target verifies. Start with `base` and `tree`."""
