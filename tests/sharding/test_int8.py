"""`quantization="int8"` on a mesh, whose cuts may fall inside a group."""

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.engine.weights import check_replaces, copied_like, delete_arrays
from tests.quantised.int8 import assert_same_weights, dequantised, weights_of
from tests.sharding.meshes import auto_mesh, pair


@pytest.mark.exhaustive
def test_loaded_and_updated_weights_are_those_of_one_device(saved_pair):
    folder, plain = saved_pair / "target", pair()[0]
    split = eaglejax.load_target(folder, mesh=auto_mesh(model=4), quantization="int8")
    assert split.layers[0].mlp.down_proj.weight[...].group_size == 4
    for found, weight in zip(weights_of(jax.device_get(split)), weights_of(plain), strict=True):
        expected = dequantised(weight) if weight.ndim == 2 else weight
        np.testing.assert_array_equal(found.astype(np.float32), expected)
    for new in (plain, eaglejax.load_target(folder, quantization="int8"), split):
        check_replaces(split, new, "target")
        copy = copied_like(split, new, "float32")
        assert_same_weights(copy, split)
        assert [w.sharding for w in jax.tree.leaves(copy)] == [
            w.sharding for w in jax.tree.leaves(split)
        ]


def test_a_copy_onto_a_mesh_shares_no_memory_with_the_callers_weights(saved_pair):
    split = eaglejax.load_target(saved_pair / "target", mesh=auto_mesh(model=4))
    theirs = eaglejax.load_target(saved_pair / "target")
    delete_arrays(copied_like(split, theirs, "float32"))
    assert_same_weights(theirs, split)
