"""Only an outermost `jit` may have XLA's options, so `generate` sets them only when it is one."""

import importlib

import jax
import pytest

import eaglejax
from tests.decode.batches import LENGTHS, PROMPTS, models
from tests.goldens import GOLDEN


def test_a_bare_call_sets_the_options_and_a_nested_one_leaves_them(monkeypatch):
    module = importlib.import_module("eaglejax.decode.generate")
    monkeypatch.setattr(module, "compiler_options", lambda: {"xla_no_such_option": True})
    monkeypatch.setattr(module, "_jitted", module._jitted.__wrapped__)

    target = models()[0]

    def decode():
        return eaglejax.generate(target, None, PROMPTS, LENGTHS, temperature=0)

    jax.jit(decode).lower()  # with no argument traced
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        decode()


def test_64_bit_defaults_are_refused_by_name():
    target = models()[0]
    with jax.enable_x64(True):
        with pytest.raises(eaglejax.EaglejaxError, match="jax_enable_x64"):
            eaglejax.generate(target, None, PROMPTS, LENGTHS, temperature=0)
        with pytest.raises(eaglejax.EaglejaxError, match="jax_enable_x64"):
            eaglejax.LLM(GOLDEN / "targets/llama3")
