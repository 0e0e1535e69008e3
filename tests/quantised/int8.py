"""int8 in groups, written out apart from the product, and checkpoints that hold its results."""

import math
import shutil

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from eaglejax.quantised import QuantisedWeight


def dequantised(weight):
    """Each group's largest weight is about 127 steps, of a size that bfloat16 can hold."""
    weight = np.asarray(weight, np.float32)
    groups = weight.reshape(-1, math.gcd(32, weight.shape[-1]))
    steps = np.abs(groups).max(-1, keepdims=True) / np.float32(126.9)
    steps = steps.astype(ml_dtypes.bfloat16).astype(np.float32)
    return (np.rint(groups / np.where(steps > 0, steps, 1)) * steps).reshape(weight.shape)


def write_dequantised(source, folder):
    """An ordinary float32 checkpoint of what int8 makes of a dense one."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    stored = safetensors.numpy.load_file(source / "model.safetensors")
    tensors = {name: dequantised(w) if w.ndim == 2 else w for name, w in stored.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def weights_of(model):
    return jax.tree.leaves(model, lambda node: isinstance(node, QuantisedWeight))


def packed_of(model):
    return [weight for weight in weights_of(model) if isinstance(weight, QuantisedWeight)]


def assert_same_weights(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours, theirs)
