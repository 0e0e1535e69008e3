"""Values that are not as wide as their keys, or that are the start of them."""

from dataclasses import replace
from functools import partial

import jax
import pytest

from eaglejax.errors import EaglejaxError
from eaglejax.ops.attention import paged_attention
from tests.pallas.cases import IDLE, Case, assert_close, decode, prompt, tree
from tests.pallas.lowered import H100, TPUS, mesh_of_one

RUNS = prompt(21), IDLE, decode(300), tree(13, 70)
LATENT = Case(RUNS, heads=5, kv_heads=1, head_size=70, value_size=50, values_in_keys=True)
CASES = {
    "the start of the key": LATENT,
    "narrower": Case(RUNS, head_size=24, value_size=10, window=20, dtype="bfloat16"),
    "wider": Case(RUNS, head_size=8, value_size=150, page_size=4),
    "the whole key": replace(LATENT, kv_heads=5, head_size=32, value_size=None),
    "half of the key": replace(LATENT, head_size=128, value_size=64),
    "DeepSeek-V3": replace(LATENT, heads=128, head_size=576, value_size=512, dtype="bfloat16"),
}
USUAL = ("the start of the key", "narrower")


def attention(case, backend):
    return partial(paged_attention, scale=case.scale, backend=backend, value_size=case.value_size)


@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in USUAL else pytest.mark.exhaustive) for x in CASES]
)
def test_matches_the_oracle(name, backend):
    arguments, expected = CASES[name].build()
    assert_close(attention(CASES[name], backend)(*arguments), expected)


def lower(case, backend, device, platform):
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), case.build()[0])
    with jax.sharding.use_abstract_mesh(mesh_of_one(device)):
        traced = jax.jit(attention(case, backend)).trace(*arguments)
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("backend", "device", "platform"),
    [("tpu", TPUS["v6e"], "tpu"), ("gpu", H100, "cuda"), ("mosaic", H100, "cuda")],
)
def test_a_named_kernel_refuses_widths_that_it_lacks(backend, device, platform):
    with pytest.raises(EaglejaxError, match=f"'{backend}' cannot run: a key of 70 whose start"):
        lower(replace(LATENT, dtype="bfloat16"), backend, device, platform)


@pytest.mark.parametrize(("device", "platform"), [(TPUS["v6e"], "tpu"), (H100, "cuda")])
def test_on_an_accelerator_auto_says_that_xla_serves(device, platform, caplog):
    assert "custom_call" not in lower(LATENT, "auto", device, platform)
    (message,) = caplog.messages
    assert "plain XLA" in message


@pytest.mark.parametrize("value_size", [0, 71])
def test_widths_that_do_not_make_a_row_are_refused(value_size):
    with pytest.raises(ValueError, match=f"rows of 70 cannot be .* values of {value_size}"):
        attention(replace(LATENT, value_size=value_size), "auto")(*LATENT.build()[0])
