import numpy as np
import pytest

from eaglejax.measure.devices import accelerator, compile_only_devices


@pytest.fixture
def card():
    """An H100 that is not here. From JAX 0.11 on, Triton learns of it only through a mesh."""
    (device,) = compile_only_devices(accelerator("h100"), 1)
    import jax

    with jax.sharding.use_abstract_mesh(
        jax.sharding.Mesh(np.array([device]), "model").abstract_mesh
    ):
        yield device
