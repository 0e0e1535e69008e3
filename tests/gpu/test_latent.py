"""Latent attention at GLM-4.7-Flash's and DeepSeek-V3's shapes, compiled for an H100."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from eaglejax.compile.key import step_options
from eaglejax.config import PLAIN
from eaglejax.engine.steps import VERIFY
from eaglejax.measure.hlo import Program
from eaglejax.models.sharding import put
from eaglejax.ops import selftest
from eaglejax.ops.attention.latent import ExpandedCase, latent_attention
from eaglejax.ops.attention.latent_forms import LatentQueries
from eaglejax.ops.dispatch import HOPPER_JAX
from eaglejax.ops.matmul.per_head import HeadRows, SplitRows
from tests.gpu.test_hopper import engine_for
from tests.short_presets import short_preset

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < HOPPER_JAX, reason="the kernels need a newer JAX"
)

# The heads, and the widths of a head's unrotated key and of its value.
SIZES = {"glm-4.7-flash": (20, 192, 256), "deepseek-v3": (128, 128, 128)}


@pytest.mark.parametrize("tree", [PLAIN, None], ids=["plain", "trees"])
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("name", SIZES)
def test_a_latent_layer_with_experts_takes_few_kernels(name, batch, tree, tmp_path, card):
    # A dense layer, then two with experts: the last of them follows one of its own kind.
    engine = engine_for(short_preset(name, tmp_path, layers=3), card)
    report = engine.compile(VERIFY, batch, context=1024, tree=tree)
    kinds = [launch.kind for launch in report.launches.layers["latent with experts"]]
    assert len(kinds) <= 26
    assert (kinds.count("attention"), kinds.count("loop"), kinds.count("branch")) == (1, 0, 0)
    assert (report.copies, report.pools_in_place) == ([], True)


def compiled_attention(card, name, tokens, context, backend="auto"):
    from tests.pallas.cases import LATENT, abstract_arguments  # it starts a back end

    heads, unrotated, value_size = SIZES[name]
    sizes = {"tokens": tokens, "page_size": 256, "max_pages": context // 256}
    _, pool, metadata = abstract_arguments(**LATENT, **sizes)
    rows = HeadRows(0, unrotated, False), HeadRows(unrotated, value_size, True)
    shaped = partial(jax.ShapeDtypeStruct, dtype="bfloat16")
    weight = SplitRows({each.start: shaped((heads, each.count, 512)) for each in rows})
    q = shaped((tokens, heads, unrotated)), shaped((tokens, heads, 64), dtype="float32")
    arguments = placed(card, (LatentQueries(*q, weight, *rows, 0.1), pool, metadata))
    traced = jax.jit(partial(latent_attention, backend=backend)).trace(*arguments)
    return traced.lower(lowering_platforms=("cuda",)).compile()


def placed(card, arrays):
    sharding = jax.sharding.make_single_device_sharding(card)
    return jax.tree.map(lambda x: put(jax.ShapeDtypeStruct(x.shape, x.dtype), sharding), arrays)


@pytest.mark.parametrize(("tokens", "kernels"), [(16, 1), (2048, 2)], ids=["decode", "prompt"])
@pytest.mark.parametrize("name", SIZES)
def test_temporaries_do_not_grow_with_the_context(name, tokens, kernels, card, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    short, long = (compiled_attention(card, name, tokens, context) for context in (2**12, 2**17))
    assert set(re.findall(r"(\d+) bytes spill", "".join(capfd.readouterr()))) == {"0"}
    assert Program(long.as_text()).kernels() == kernels  # one for each form
    small, large = (each.memory_analysis().temp_size_in_bytes for each in (short, long))
    assert large <= small + 2**12  # a row of the page table


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("name", SIZES)
def test_triton_compiles_both_forms(name, card):
    assert Program(compiled_attention(card, name, 2048, 2**12, "gpu").as_text()).kernels() == 2


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize("kernel", ["gpu", "mosaic"])
def test_the_expanded_forms_self_test_compiles(kernel, card):
    """Otherwise every start on a real card would fall back."""
    case = ExpandedCase(kernel, 128, 64, 128, 512, "bfloat16")
    arguments = placed(card, (np.int32(2), *case.arguments()))
    for function, kernels in (case.reference, 0), (case.kernel, 1):
        program = selftest._compiled(function, arguments, step_options("cuda", False))
        assert Program(program.as_text()).kernels() == kernels
