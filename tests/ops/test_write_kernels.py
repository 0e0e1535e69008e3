"""When the kernels that write to KV pools are chosen, and what their self-tests find."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from eaglejax.ops import dispatch
from eaglejax.ops.attention import write_selftest
from eaglejax.ops.attention.backends import WITHOUT_MOSAIC
from eaglejax.ops.attention.layout import Moves
from eaglejax.ops.attention.norm_rope import HeadSettings
from eaglejax.ops.attention.write_selftest import PAGES, MoveCase, WriteCase
from eaglejax.ops.attention.writes import move_in_pools, norm_rope_attention
from eaglejax.ops.selftest import compare
from eaglejax.pallas.attention import mosaic_move, mosaic_write
from eaglejax.pallas.attention.mosaic_refs import interpreted
from tests.pallas.cases import MOSAIC_RUNS, ON_GPU, abstract_layer
from tests.pallas.lowered import H100, mesh_of_one

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the card there is the real one"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

A100 = jax.sharding.AbstractDevice("NVIDIA A100", num_cores=None, platform="gpu")
HAS_KERNELS = jax.__version_info__ >= dispatch.HOPPER_JAX  # if not, only attention is in Mosaic
FP8 = "float8_e4m3fn"
WRITE = WriteCase(2, 32, ("bfloat16",) * 2, HeadSettings(1e-6), (1, 16, 128), "bfloat16", FP8)
MOVE = MoveCase(2, (2, 16, 128), "bfloat16")


def mosaic_kernels(card=H100, backend="auto", **shapes):
    """Count those of one layer and of the move that follows it."""

    def step(pool, qkv, norm_rope, places, metadata):
        arguments = qkv, norm_rope, pool, places, metadata
        out, pool = norm_rope_attention(*arguments, scale=0.1, backend=backend)
        return out, move_in_pools([pool], Moves(metadata.query_starts, places, places, 8), backend)

    with jax.sharding.use_abstract_mesh(mesh_of_one(card)):
        traced = jax.jit(step).trace(*abstract_layer(**{"head_size": 64, "words": 1} | shapes))
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({"pool_dtype": FP8}, 3),
        ({"pairs": 8}, 2),  # attention and the move
        ({"dtype": "float16"}, 1),  # the move
        ({"head_size": 48}, 0),
        ({"card": A100}, 0),
        ({"backend": "xla"}, 0),
        ({"backend": WITHOUT_MOSAIC}, 0),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_each_kernel_is_used_only_where_it_fits(options, kernels):
    assert mosaic_kernels(**options) == (kernels if HAS_KERNELS else kernels > 1)


@pytest.mark.skipif(not HAS_KERNELS, reason="this JAX is too old for them")
def test_a_kernel_that_fails_its_self_test_gives_way_to_xla(monkeypatch, caplog):
    monkeypatch.setattr(write_selftest, "case_failure", lambda title, *_: f"{title} is wrong")
    assert mosaic_kernels(tokens=5) == 1
    assert caplog.text.count("in plain XLA") == caplog.text.count("is wrong") == 2


def fault(case, kernel):
    return compare(kernel, case.reference, case.arguments(), jax.devices()[0])


WRONG_WRITES = {
    "turns backwards": lambda rope, places: (replace(rope, sin=-rope.sin), places),
    "norms k as q": lambda rope, places: (replace(rope, k_weight=rope.q_weight), places),
    "writes padding": lambda rope, places: (rope, (jnp.minimum(places[0], PAGES - 1), places[1])),
}


@pytest.mark.parametrize("name", WRONG_WRITES)
def test_a_wrong_write_is_found(name):
    def kernel(q, k, v, norm_rope, pool, places):
        norm_rope, places = WRONG_WRITES[name](norm_rope, places)
        return WRITE.reference(q, k, v, norm_rope, pool, places)

    assert "differs from the reference" in fault(WRITE, kernel).cause


def test_moves_made_in_the_wrong_order_are_found():
    def kernel(exact, pools, moves):
        for token in reversed(range(len(moves.old[0]))):
            one = jax.tree.map(lambda x: x[token][None], moves)  # noqa: B023
            pools = list(MOVE.reference(exact, pools, one))
        return jnp.stack(pools)

    assert "differs from the reference" in fault(MOVE, kernel).cause


if MOSAIC_RUNS:

    def test_our_kernels_pass_their_self_tests(monkeypatch):
        write, move = mosaic_write.norm_rope_write, mosaic_move.move_rows

        def interpreted_write(qkv, norm_rope, pool, places):
            rows = jax.ShapeDtypeStruct((1, 64, 64), qkv[0].dtype)
            return interpreted(write, (rows, pool), qkv, norm_rope, pool, places)

        monkeypatch.setattr(mosaic_write, "norm_rope_write", interpreted_write)
        monkeypatch.setattr(
            mosaic_move, "move_rows", lambda pools, moves: interpreted(move, pools, pools, moves)
        )
        assert fault(WRITE, WRITE.kernel) is fault(MOVE, MOVE.kernel) is None
