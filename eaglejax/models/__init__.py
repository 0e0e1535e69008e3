"""The target model, and the layers that it shares with drafters. Start at `target.py`."""
