"""The paged KV cache that target and drafter share. Start at `manager.py`, then `paged.py`."""
