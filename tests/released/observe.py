"""What `write.py` records with the release, and the tests compute again. Public names only."""

import hashlib

import jax
import numpy as np
from flax import nnx

import eaglejax

TOKENS = [2, 9, 17, 6, 30, 11, 9, 17, 24, 1, 3, 8]
TREE = {"num_speculative_tokens": 3, "eagle_topk": 2, "num_draft_tokens": 7}


def digests(model):
    """A digest of each array, in pytree order: the order that a corpus's fingerprint follows."""
    arrays = map(np.asarray, jax.tree.leaves(model))
    return [f"{a.dtype} {a.shape} {hashlib.sha256(a.tobytes()).hexdigest()[:12]}" for a in arrays]


def logits(target):
    return np.asarray(jax.jit(lambda target: target(np.array([TOKENS])))(target))[0]


def draft_trees(target, head):
    rounds = eaglejax.watch_rounds(target, head, TOKENS, TREE, max_new_tokens=8)
    return [[each.tokens, each.parents, each.emitted] for each in rounds]


def weights(head):
    flat = nnx.to_flat_state(nnx.state(head, nnx.Param))
    return {".".join(map(str, path)): np.asarray(weight[...]) for path, weight in flat}
