"""The trainer's step through the real compiler, at a real model's size."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.weights import abstract
from eaglejax.draft.eagle.model import EagleHead
from eaglejax.models.target import Target
from eaglejax.presets import read_config
from eaglejax.train.data.corpus import LANES, Batch
from eaglejax.train.methods.eagle import head_config
from eaglejax.train.step import TrainState, train_step
from tests.tpu.compiler import compile_for

V5E_BYTES = 16e9
LENGTH = 512  # the default, with every token an answer's


@pytest.mark.parametrize("mesh", ["v5e"], indirect=True)
def test_the_training_step_for_qwen3_1_7b_fits_one_v5e(mesh):
    config = target_config(read_config("qwen3-1.7b").shapes["target"], "bfloat16")
    target = jax.tree.map(lambda w: w.update(dtype=jnp.bfloat16), abstract(partial(Target, config)))
    head = abstract(partial(EagleHead, head_config(config, "bfloat16")))
    state = jax.eval_shape(partial(TrainState.start, anchored=True), head)
    ids = np.zeros((LANES, LENGTH), np.int32)
    features = jax.ShapeDtypeStruct((LANES, LENGTH, 3 * config.hidden_size), jnp.bfloat16)
    batch = Batch(ids, features, ids, ids, ids > 0)

    # The whole target stays on the device while its head trains, so unused weights count too.
    arguments = state, target, batch, np.float32(1)
    compiled = compile_for(mesh, train_step, *arguments, donate_argnums=0, keep_unused=True)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert held > 2 * 1.7e9
    assert held + memory.temp_size_in_bytes < V5E_BYTES
