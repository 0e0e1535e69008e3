"""These tests need libtpu but no TPU: `make test-tpu-compile`.

libtpu has an environment of its own, because every JAX process would otherwise pick it up.
"""

import importlib.util

import numpy as np
import pytest


@pytest.fixture(scope="module", params=["v5e", "v6e"])
def mesh(request):
    if importlib.util.find_spec("libtpu") is None:
        pytest.fail("libtpu is not installed here: run `make test-tpu-compile`", pytrace=False)
    import jax
    from jax.experimental import topologies

    devices = topologies.get_topology_desc(f"{request.param}:2x2", "tpu").devices
    return jax.sharding.Mesh(np.array(devices[:1]), ("model",))
