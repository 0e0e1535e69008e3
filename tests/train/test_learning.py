"""What makes a short training run count: the primed attention, and the fast products."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from eaglejax.draft.block.model import BlockHead
from eaglejax.draft.eagle.model import EagleHead
from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.models.rope import Rope
from eaglejax.train.methods import METHODS
from eaglejax.train.methods import block as block_method
from eaglejax.train.methods.eagle import head_config, init_attention
from eaglejax.train.methods.recipe import HeadSizes, InitInputs, Sample
from eaglejax.train.mixed_precision import with_bfloat16_matmuls
from eaglejax.train.step import TrainState, lr_schedule


def test_primed_heads_seek_their_own_row_and_the_earlier_token():
    layer = LayerConfig(96, 8, heads=3, kv_heads=1, head_size=64, norm_eps=1e-6, rope=Rope(1e5))
    config = head_config(TargetConfig((layer,), 200, 256, tied_embeddings=True), "float32")
    head, random = EagleHead(config, nnx.Rngs(0)), np.random.default_rng(0)
    table = random.normal(size=(200, 96))
    init_attention(head, InitInputs(table.__getitem__, np.eye(96), Sample(np.arange(200), None)))

    text = np.tile(np.arange(20), 2)
    features = np.hstack([table[text[:-1]], random.normal(size=(39, 2 * 96))])

    @jax.jit
    def scores(head):
        def attend(spec, memory, q, k, v):
            return q, jnp.einsum("rhd,td->hrt", q, k[:, 0])

        state = head.read_target(jnp.asarray(features))
        return head.run(jnp.asarray(table[text[1:]]), state, jnp.arange(39), attend, [None])[1][0]

    own, copying, _ = np.where(np.tri(39), scores(head), -np.inf).argmax(-1)
    rows = np.arange(39)
    assert (own == rows).mean() > 0.9
    assert (copying == rows - 19)[19:].mean() > 0.9


def test_a_primed_block_seeks_the_contexts_last_row_and_the_anchor():
    layer = LayerConfig(96, 8, heads=3, kv_heads=1, head_size=64, norm_eps=1e-6, rope=Rope(1e5))
    target = TargetConfig((layer,) * 4, 200, 256, tied_embeddings=True)
    head = BlockHead(METHODS["dspark"](target, "float32", HeadSizes()), nnx.Rngs(0))
    random, length, size = np.random.default_rng(0), 40, head.config.block_size
    # As in a real model, tokens have a part in common, and so have states.
    table = random.normal(size=(200, 96)) + random.normal(size=96)
    states = 30 * (random.normal(size=(400, 3 * 96)) + random.normal(size=3 * 96))
    block_method.init_attention(
        head, InitInputs(table.__getitem__, np.eye(96), Sample(np.arange(199), states))
    )

    @jax.jit
    def scores(head):
        def attend(spec, context, q, k, v):
            return q, jnp.einsum("rhd,thd->hrt", q, jnp.concatenate([context, k]))

        keeper = SimpleNamespace(keep=lambda spec, memory, k, v: k)
        _, contexts = head.remember(
            jnp.asarray(states[:length]), jnp.arange(length), keeper, [None]
        )
        block = jnp.asarray(table[[7] + [head.config.mask_token_id] * (size - 1)])
        return head.run(block, length + jnp.arange(size), [attend], contexts)[1][0]

    assert scores(head).argmax(-1).tolist() == [[length - 1] * size] * 2 + [[length] * size]


def test_bfloat16_products_give_nearly_the_same_gradients():
    def loss(x, y):
        return jax.jit(lambda x, y: jnp.einsum("ibj,kjb->bik", x, y))(x, y).var()

    random = np.random.default_rng(0)
    operands = np.float32(random.normal(size=(4, 2, 5))), np.float32(random.normal(size=(3, 5, 2)))
    gradients = jax.grad(loss, argnums=(0, 1))
    exact, rounded = (
        jax.jit(gradients)(*operands),
        jax.jit(with_bfloat16_matmuls(gradients))(*operands),
    )
    for one, other in zip(exact, rounded, strict=True):
        np.testing.assert_allclose(other, one, atol=0.02)
    traced = jax.jit(with_bfloat16_matmuls(gradients)).trace(*operands)
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all(line.count("xbf16>") == 2 for line in products)


def test_the_first_step_against_the_clock_learns():
    assert lr_schedule(0.0) > 0


def test_a_learner_holds_float32_weights_and_computes_in_bfloat16():
    """An update of a thousandth would vanish from a bfloat16 weight."""
    layer = LayerConfig(16, 8, heads=2, kv_heads=1, head_size=8, norm_eps=1e-6, rope=Rope(1e5))
    config = head_config(TargetConfig((layer,), 32, 64, tied_embeddings=True), "bfloat16")

    def start():
        head = optax.tree.cast(EagleHead(config, nnx.Rngs(0)), jnp.bfloat16)
        return TrainState.start(head, anchored=False)

    state = jax.eval_shape(start)
    floats = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    assert {leaf.dtype.name for leaf in floats} == {"float32"}
    assert state.head.config.dtype == "bfloat16"
