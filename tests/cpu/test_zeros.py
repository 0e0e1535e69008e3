import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from eaglejax.cpu.native import lazy_zeros_like

pytestmark = pytest.mark.usefixtures("kernels")


def zeros(*sizes):
    shapes = [jax.ShapeDtypeStruct((size,), jnp.uint8) for size in sizes]
    return jax.block_until_ready(jax.jit(lambda: lazy_zeros_like(shapes))())


def test_used_memory_is_cleared_to_its_edges():
    sizes = [1, 4095, 4096, 8191, 50_001] * 8
    jax.block_until_ready([jnp.full(size, 255, jnp.uint8) for size in sizes])
    assert not any(np.asarray(array).any() for array in zeros(*sizes))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere they are written at once")
def test_they_take_no_memory():
    before = psutil.Process().memory_info().rss
    held = zeros(2**29, 2**29)
    assert psutil.Process().memory_info().rss - before < held[0].nbytes / 4
