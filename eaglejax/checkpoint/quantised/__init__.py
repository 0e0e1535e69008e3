"""Quantised checkpoints: `config` reads what they state, and `gather` packs their tensors.

`shapes` gives a model without weights the layout that such a checkpoint would.
"""
