"""Training a draft head. `run.py` holds the whole pipeline, so start there.

`data/` writes a corpus of conversations and the target's hidden states. `init.py` and `methods/`
make a new head. `loop.py`, `step.py` and `loss.py` train it, and `export/` writes it out.
"""
