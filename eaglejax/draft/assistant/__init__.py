"""Gemma 4's assistant, a drafter that reads the target's KV cache."""
