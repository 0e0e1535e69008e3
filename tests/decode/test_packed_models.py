"""Every family and drafter with packed matrices, against the same numbers in plain arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.decode.weight_format import Packing
from eaglejax.engine.weights import restored
from eaglejax.quantised import QuantisedWeight
from tests.draft.block_cases import named
from tests.draft.mtp_references import CASES as MTP_CASES
from tests.goldens import golden
from tests.hopper import packed_codes, pretend_hopper
from tests.models.references import TOKENS, TREE, random_model, reference_logits, sampled


def packed(target, head=None):
    """The matrices are bfloat16, and the arithmetic stays float32, so that results can be equal."""
    target, head = jax.tree.map(
        lambda w: w.astype(jnp.bfloat16) if w.ndim >= 2 and w.dtype == jnp.float32 else w,
        (target, head),
    )
    with pretend_hopper():
        Packing(has_kernel=True, rounds_head=True, expert_codes={"12bit"}).apply(target, head)
    assert packed_codes((target, head)) == ({"12bit", "int8"} if head else {"12bit"})
    return target, head


def unpacked(model):
    def is_quantised(weight):
        return isinstance(weight, QuantisedWeight)

    return jax.tree.map(
        lambda w: w.astype(jnp.float32) if is_quantised(w) else w,
        restored(model),
        is_leaf=is_quantised,
    )


def decode(target, head):
    """One greedy row, and one so hot that even a random head, which shares its noise, is right."""
    return eaglejax.generate(
        target, head, TOKENS[:, :4] % 40, [4, 3], key=jax.random.key(0), max_new_tokens=24,
        temperature=np.float32([0, 3]), speculative_config=TREE,
    )  # fmt: skip


def assert_drafts_alike(target, head):
    models = packed(target, head)
    found, expected = decode(*models), decode(*unpacked(models))
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_array_equal(found.rounds, expected.rounds)
    assert (found.rounds < found.lengths - 1).any()


@pytest.mark.parametrize(
    "case", sampled(["gemma4-shared", "gemma4-moe", "glm", "qwen3-next", "deepseek"], "glm")
)
def test_logits_are_those_of_transformers(case, tmp_path):
    theirs = random_model(case)
    for weight in theirs.state_dict().values():
        weight.copy_(weight.bfloat16())
    theirs.save_pretrained(tmp_path)
    target, _ = packed(eaglejax.load_target(tmp_path, "float32"))
    found = jax.jit(lambda target: target(TOKENS))(target)
    np.testing.assert_allclose(found, reference_logits(theirs), atol=5e-4)


def test_an_eagle_head_drafts_alike():
    assert_drafts_alike(golden().target, golden().head)


@pytest.mark.exhaustive
def test_a_block_head_drafts_alike(tmp_path):
    assert_drafts_alike(*named("DSpark in place").load(tmp_path))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["three-layers", "qwen3.5", "deepseek", "clustered", "DFlash 2", "P-EAGLE"]
)
def test_other_drafters_trace(name, reference, tmp_path):
    """Code that read a matrix as an array would fail here."""
    if name in MTP_CASES:
        models = reference(name).target, reference(name).head
    else:
        models = named(name).load(tmp_path)
    traced = jax.make_jaxpr(lambda *models: decode(*packed(*models)))(*models)
    assert "streaming_matmul" in str(traced)
