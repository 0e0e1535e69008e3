"""An adapter kept beside its weight. `make test-tunix` runs it in models, and on a mesh."""

import jax.numpy as jnp
import numpy as np

from eaglejax.ops.matmul import LoraWeight, project


def test_an_adapter_too_small_for_bfloat16_weights_is_not_lost():
    random = np.random.default_rng(0)
    x, base, down, up = (
        jnp.asarray(random.normal(0, size, shape), jnp.bfloat16)
        for size, shape in [(1, (3, 64)), (1, (40, 64)), (1, (4, 64)), (1e-4, (40, 4))]
    )
    adapted, plain = project(x, LoraWeight(base, down, up), base, out_dtype=jnp.float32)
    expected = np.float64(x) @ (np.float64(up) @ np.float64(down)).T
    np.testing.assert_allclose(adapted - plain, expected, atol=0.02 * np.abs(expected).max())
