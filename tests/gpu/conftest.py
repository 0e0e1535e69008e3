import re
from functools import partial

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


@pytest.fixture
def kernel_registers(card, monkeypatch, capfd):
    """Compile a self-test as a real card would. Refuse spills, and return the registers used."""
    import jax

    from eaglejax.compile.key import step_options
    from eaglejax.measure.hlo import Program
    from eaglejax.ops import selftest

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(card))

    def compiled(kernel, case):
        given = jax.tree.map(lambda x: placed(x.shape, x.dtype), (np.int32(2), *case.arguments()))
        assert not Program(selftest._compiled(case.reference, given, {}).as_text()).kernels()
        program = selftest._compiled(kernel, given, step_options("cuda", graph_loops=False))
        assert Program(program.as_text()).kernels() == 1
        report = "".join(capfd.readouterr())
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert "serialized" not in report  # ptxas's word for matmuls that it will not overlap
        assert "ignored" not in report  # as it says of a request for registers that it refuses
        return int(re.findall(r"Used (\d+) registers", report)[-1])

    return compiled
