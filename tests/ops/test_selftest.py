"""A kernel's trial, with the CPU standing in for a GPU whose kernel each test supplies."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.cli.main import run
from eaglejax.decode.setup import _attention_shapes
from eaglejax.decode.state import Models
from eaglejax.draft.registry import select_drafter
from eaglejax.ops.attention import backends, paged_attention, selftest, xla
from eaglejax.ops.attention.selftest import AttentionShape, selftest_cases
from eaglejax.pallas.attention import mosaic, tpu, triton
from tests.goldens import golden
from tests.pallas.cases import ON_GPU, assert_close, oracle, seen_slots

pytestmark = pytest.mark.skipif(ON_GPU, reason="the real kernels are tried there")

SHAPE = AttentionShape(4, 2, 64, "bfloat16", page_size=16, tree_size=40)
CASE = golden().prompts[0]


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Makes `attend` the device's own kernel. The result lists its calls."""
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(backends.PLATFORM_KERNELS, "cpu", ("gpu",))
    monkeypatch.setattr(triton, "unsupported_reason", lambda *shapes: None)

    def install(attend):
        calls = []

        def counted(*given, **options):
            calls.append(1)
            return attend(*given, **options)

        monkeypatch.setattr(triton, "attend", counted)
        return calls

    selftest._checked.cache_clear()
    yield install
    selftest._checked.cache_clear()


def prove(backend="auto", shape=SHAPE):
    """As a new process would."""
    selftest._checked.cache_clear()
    return selftest.checked_backend(backend, [shape], jax.devices()[0])


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def misreading(**changes):
    def attend(q, pool, seen, scale):
        fields = {name: change(getattr(seen, name)) for name, change in changes.items()}
        return xla.attend(q, pool, replace(seen, **fields), scale)

    return attend


def refusing(*arguments):
    raise NotImplementedError("no lowering for\nthis operation")


WRONG = {
    "ignores windows": misreading(first_visible=jnp.zeros_like),
    "sees a tree's other branches": misreading(ancestors=lambda bits: bits | bits >> 1),
    "reads one word of ancestors": misreading(ancestors=lambda bits: bits.at[:, 1:].set(0)),
    "reads past the end": misreading(kv_lengths=lambda n: n + 1, ancestors=lambda bits: bits | 2),
    "stops at 1,024 slots": misreading(kv_lengths=partial(jnp.minimum, 1024)),
    "stops after 264 jobs": misreading(kv_lengths=lambda n: n.at[264 // SHAPE.kv_heads :].set(0)),
    "fails a lone query": lambda q, *rest: xla.attend(q, *rest) * (len(q) > 1),
}


def test_the_cases_mean_what_the_reference_takes_them_to():
    shape = replace(SHAPE, dtype="float32")
    for q, pool, seen in selftest_cases(shape):
        out = jax.jit(xla.attend)(q, pool, seen, 0.01)
        owners = np.repeat(np.arange(len(seen.kv_lengths)), np.diff(seen.query_starts))
        for token, owner in enumerate(owners):
            bits = np.unpackbits(seen.ancestors[token].view(np.uint8), bitorder="little")
            slots = seen_slots(seen.first_visible[token], seen.tree_start[token], bits)
            kv = pool[seen.page_table[owner, slots // 16], :, slots % 16]
            assert_close(out[token], oracle(q[token], kv, 0.01))


@pytest.mark.parametrize(("kernel", "dtype"), [(triton, "bfloat16"), (tpu, "float32")])
def test_our_kernels_pass_and_are_tried_once(install, caplog, kernel, dtype):
    calls, shape = install(partial(kernel.attend, interpret=True)), replace(SHAPE, dtype=dtype)
    assert (prove("auto", shape), len(calls)) == ("auto", 3)
    assert (prove("gpu", shape), len(calls)) == ("gpu", 3)
    assert not warnings(caplog)


def test_latent_attention_is_tried_with_its_values_in_its_keys(install):
    shape = AttentionShape(5, 1, 48, "bfloat16", page_size=16, tree_size=4, value_size=32)
    calls = install(partial(triton.attend, interpret=True))
    assert (prove(shape=shape), len(calls)) == ("auto", 3)

    def reads_the_keys_end(q, pool, *rest, value_size):
        return xla.attend(q[..., ::-1], pool[..., ::-1], *rest, value_size)

    install(reads_the_keys_end)
    assert prove(shape=replace(shape, page_size=32)) == "xla"


def test_a_kernel_is_tried_in_captured_loops_only_for_an_engine_that_has_them(install, monkeypatch):
    install(refusing)
    asked = []
    monkeypatch.setattr(
        "eaglejax.ops.selftest.step_options", lambda _, loops: asked.append(loops) or {}
    )
    prove()
    selftest.checked_backend("auto", [SHAPE], jax.devices()[0], graph_loops=True)
    assert asked == [False, True]


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_found(install, fault):
    install(WRONG[fault])
    assert prove() == "xla"


@pytest.mark.parametrize("triton_works", [True, False])
def test_triton_is_tried_when_mosaic_fails(install, monkeypatch, caplog, triton_works):
    monkeypatch.setitem(backends.PLATFORM_KERNELS, "cpu", ("mosaic", "gpu"))
    monkeypatch.setattr(backends, "_mosaic_unsupported_reason", lambda platform: None)
    monkeypatch.setattr(mosaic, "attend", refusing)
    calls = install(xla.attend if triton_works else refusing)
    backend = prove()
    assert "'mosaic' kernel does not compile" in warnings(caplog)[0]
    assert len(warnings(caplog)) == (1 if triton_works else 2)

    calls.clear()
    paged_attention.lower(*next(selftest_cases(SHAPE)), scale=0.1, backend=backend)
    assert len(calls) == triton_works


def test_the_cases_have_the_pools_own_dtype():
    q, pool, _ = next(selftest_cases(replace(SHAPE, pool_dtype="float8_e4m3fn")))
    assert (q.dtype, pool.dtype) == (jnp.bfloat16, jnp.float8_e4m3fn)


def test_float32_that_was_rounded_is_found(install):
    install(lambda q, *rest: xla.attend(jax.lax.reduce_precision(q, 8, 10), *rest))
    assert prove(shape=replace(SHAPE, dtype="float32")) == "xla"


def test_a_failure_is_one_line_at_each_start_until_the_cache_is_cleared(install, caplog, capsys):
    calls = install(refusing)
    assert (prove(), prove(), len(calls)) == ("xla", "xla", 1)
    first, second = warnings(caplog)
    assert first == second
    assert "'gpu' kernel does not compile (NotImplementedError: no lowering for this" in first
    with pytest.raises(eaglejax.EaglejaxError, match="does not compile"):
        prove("gpu")
    assert (prove(shape=replace(SHAPE, page_size=32)), len(calls)) == ("xla", 2)

    assert run(["cache", "list"]) == run(["cache", "clear"]) == 0
    assert "damaged" not in capsys.readouterr().out
    assert (prove(), len(calls)) == ("xla", 3)


def full(*arguments):
    raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")


@pytest.mark.parametrize("kernel", [full, lambda q, *_: jax.pure_callback(full, jax.typeof(q), q)])
def test_what_a_full_device_may_cause_is_not_remembered(install, kernel):
    calls = install(kernel)
    assert (prove(), prove(), len(calls)) == ("xla", "xla", 2)


def test_each_shape_of_both_models_is_tried():
    pair = golden("eagle3-narrow")
    layers = pair.target.config.layers[0], pair.head.config.layers[0]
    expected = {AttentionShape(x.heads, x.kv_heads, x.head_size, "float32", 4, 8) for x in layers}
    drafter = select_drafter(eaglejax.config.SpeculativeConfig(), pair.head)
    assert set(_attention_shapes(Models(pair.target, drafter), 4, 8)) == expected
    assert len(expected) == 2


def test_llm_gives_the_right_tokens_in_spite_of_a_wrong_kernel(install, caplog):
    install(lambda *arguments: -xla.attend(*arguments))
    make = partial(eaglejax.LLM, golden().target_folder, None, max_num_batched_tokens=1)
    params = eaglejax.SamplingParams(temperature=0, max_tokens=48)
    (result,) = make().generate({"prompt_token_ids": CASE["prompt_token_ids"]}, params)
    assert result.outputs[0].token_ids == CASE["token_ids"]
    (line,) = warnings(caplog)
    assert "differs from the reference" in line
    with pytest.raises(eaglejax.EaglejaxError, match="differs from the reference"):
        make(attention_backend="gpu")


@pytest.mark.exhaustive
def test_so_does_generate_under_a_trace(install, caplog):
    install(lambda *arguments: -xla.attend(*arguments))
    generate = partial(eaglejax.generate, max_new_tokens=48, temperature=0)
    arguments = golden().target, None, np.int32([CASE["prompt_token_ids"]]), np.int32([5])
    assert jax.jit(generate)(*arguments).tokens[0].tolist() == CASE["token_ids"]
    assert len(warnings(caplog)) == 1
    with pytest.raises(eaglejax.EaglejaxError, match="differs from the reference"):
        jax.jit(partial(generate, attention_backend="gpu"))(*arguments)
