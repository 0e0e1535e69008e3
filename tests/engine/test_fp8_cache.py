"""`kv_cache_dtype="fp8"`: every token reads rounded KV, so speculation changes nothing."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax import LLM
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models.attention import attend_causally
from eaglejax.ops.attention.layout import Widths
from tests.engine.engines import GREEDY, OPTIONS, make_engine, outputs, random_prompt, results
from tests.goldens import golden
from tests.oracle import log_softmax
from tests.tiny import LATENT, RECURRENT, tiny_layer, tiny_pair, tiny_target

FP8 = replace(OPTIONS, kv_cache_dtype="fp8", max_num_batched_tokens=8)
RATED = replace(GREEDY, logprobs=0)
PROMPTS = [each["prompt_token_ids"] for each in golden().prompts[:2]]


def logprobs_of(out):
    return [rated.logprob for entry in out.logprobs for rated in entry.values()]


def assert_greedy_under(logits, out):
    """`logits` are those of the prompt and the answer together."""
    expected = log_softmax(np.float64(logits))[-len(out.token_ids) - 1 : -1]
    assert out.token_ids == expected.argmax(-1).tolist()
    np.testing.assert_allclose(logprobs_of(out), expected.max(-1), atol=1e-4)


def pool_bits(engine):
    return {8 * pool.dtype.itemsize for pool in jax.tree.leaves(engine.runner.state.cache)}


def test_speculation_and_prefix_hits_give_plain_decodings_tokens():
    params = [RATED, replace(RATED, temperature=1.5, seed=3)]
    plain = outputs(make_engine(LoadedModels(golden().target), False, FP8), PROMPTS, params)
    engine = make_engine(options=FP8)
    assert pool_bits(engine) == {8}  # the head's too
    for is_warm in (False, True):
        for result, wanted in zip(results(engine, PROMPTS, params), plain, strict=True):
            (out,) = result.outputs
            assert (result.num_cached_tokens > 0) == is_warm
            assert out.token_ids == wanted.token_ids
            assert sum(out.accepted) > 0
            np.testing.assert_allclose(logprobs_of(out), logprobs_of(wanted), atol=1e-4)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_logprobs_are_those_of_transformers_with_a_rounded_cache():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

    class RoundedCache(transformers.DynamicCache):
        def update(self, keys, values, *rest, **options):
            rounded = (x.to(torch.float8_e4m3fn).float() for x in (keys, values))
            return super().update(*rounded, *rest, **options)

    folder = golden().target_folder
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = vars(FP8) | {"model": folder, "dtype": "float32", "speculative_config": None}
    with LLM(**settings | {"kv_cache_dtype": "fp8_e4m3"}) as llm:
        out = llm.generate({"prompt_token_ids": PROMPTS[0]}, RATED)[0].outputs[0]
    with torch.no_grad():
        tokens = torch.tensor([PROMPTS[0] + out.token_ids])
        assert_greedy_under(theirs(tokens, past_key_values=RoundedCache()).logits[0].numpy(), out)
        with pytest.raises(AssertionError):  # so the rounding is large enough to be seen
            assert_greedy_under(theirs(tokens).logits[0].numpy(), out)


def test_the_same_engine_without_the_option_loads_no_program_of_an_fp8_one():
    pair = LoadedModels(golden().target)
    outputs(make_engine(pair, options=FP8), PROMPTS)
    engine = make_engine(pair, options=replace(FP8, kv_cache_dtype="auto"))
    assert pool_bits(engine) == {32}
    assert outputs(engine, PROMPTS)[0].token_ids == golden().prompts[0]["token_ids"][:20]


def test_no_step_converts_a_whole_pool():
    engine = make_engine(LoadedModels(golden().target), options=replace(FP8, num_blocks=20_000))
    outputs(engine, PROMPTS[:1], replace(GREEDY, max_tokens=1))
    pool = jax.tree.leaves(engine.runner.state.cache)[0]
    for program in engine.runner.programs._compiled.values():
        assert program.memory_analysis().temp_size_in_bytes < pool.nbytes


def rounded_logits(target, tokens):
    """A pass with no cache, whose keys and values are rounded as they are made."""

    def attend(spec, memory, q, k, v):
        k, v = (x.astype(jnp.float8_e4m3fn).astype(x.dtype) for x in (k, v))
        return attend_causally(spec, memory, q, k, v)

    @jax.jit
    def run(target, tokens):
        inputs = tokens, target.embed(tokens), jnp.arange(tokens.shape[1])
        states, _ = target.run(*inputs, attend, [None] * len(target.kv_specs))
        return target.logits(states.final)[0]

    return run(target, np.int32([tokens]))


def test_latent_and_sliding_layers_are_rounded_and_recurrent_states_are_not():
    target, _ = tiny_pair(RECURRENT, LATENT, tiny_layer(window=6))
    lookup = SpeculativeConfig("ngram", num_speculative_tokens=3, prompt_lookup_min=1)
    engine, prompt = make_engine(LoadedModels(target, None, lookup), options=FP8), random_prompt(19)
    assert pool_bits(engine) == {8, 32}
    (out,) = outputs(engine, [prompt], RATED)
    assert_greedy_under(rounded_logits(target, prompt + out.token_ids), out)


@pytest.mark.parametrize(("dtype", "gain"), [("bfloat16", 2), ("float32", 4)])
def test_the_pool_holds_more_tokens_in_the_same_memory(dtype, gain):
    pair = LoadedModels(tiny_target(max_positions=8192, dtype=dtype))
    hardware = Hardware(ACCELERATOR, [(40_000_000, 0)])
    wide, narrow = (
        fit_capacity(EngineArgs(kv_cache_dtype=name), pair.models, pair.trees, hardware=hardware)
        for name in ("auto", "fp8")
    )
    assert narrow.pool_tokens == pytest.approx(gain * wide.pool_tokens, abs=gain * wide.page_size)


def test_a_default_pool_stays_within_tritons_offsets_and_a_larger_one_is_left_to_xla():
    triton = pytest.importorskip("eaglejax.pallas.attention.triton")
    pair, args, _ = abstract_setup("qwen3.5-0.8b", {"kv_cache_dtype": "fp8"})
    hardware = Hardware(ACCELERATOR, [(44 * 2**30, 0)])
    sizes = fit_capacity(args, pair.models, pair.trees, hardware=hardware).sizes
    pools = jax.tree.leaves(pair.models.abstract_cache(sizes))
    pool = max((each for each in pools if each.dtype.itemsize == 1), key=lambda each: each.size)
    assert 0.9 * 2**31 < pool.size <= 2**31
    widths = Widths(256, 256, 512)
    assert triton.unsupported_reason(pool, None, widths) is None
    larger = pool.update(shape=(pool.shape[0] * 3 // 2, *pool.shape[1:]))
    assert "32-bit offsets" in triton.unsupported_reason(larger, None, widths)
