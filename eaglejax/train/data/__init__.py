"""Turning the user's dataset into a corpus of conversations and the target's hidden states."""
