"""Write a copy of the bundled head that is just as confident, but always wrong.

That is the worst case for adaptive speculation, since its drafts are not dropped as unlikely.

    python benchmarks/useless_head.py FOLDER
    eaglejax bench --speculative-config '{"model": "FOLDER"}'
"""

import sys

import jax.numpy as jnp

import eaglejax
from eaglejax.presets import DEFAULT_MODEL

if __name__ == "__main__":
    head = eaglejax.load_head(None, eaglejax.load_target(DEFAULT_MODEL))
    rows = head.lm_head.weight[...]
    head.lm_head.weight[...] = jnp.roll(rows, len(rows) // 2, axis=0)
    eaglejax.save(head, sys.argv[1])
