"""The docs' examples. Those that need a server, a mesh or tunix run beside such tests."""

import jax
import numpy as np
import optax
import pytest

from eaglejax import SamplingParams
from eaglejax.presets import DEFAULT_MODEL
from tests import oracle
from tests.goldens import golden, ids_of, text_of, write_chat_model
from tests.manual import PAGES, examples, run_page

PROMPTS = [[24, 5, 80, 17], [91, 3, 0, 0]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    head = golden().folder / "head"
    return {
        DEFAULT_MODEL: write_chat_model(tmp_path_factory.mktemp("manual") / "model"),
        "meta-llama/Llama-3.1-8B-Instruct": golden().target_folder,
        "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B": head,
        "load_head(None": f"load_head({str(head)!r}",
        "[[6403, 1980, 253, 655], [504, 3575, 0, 0]]": PROMPTS,
    }


def test_no_page_with_an_example_is_left_out():
    here = {"README", "library", "loops", "targets", "heads", "compile-cache"}
    names = {page.removeprefix("docs/").removesuffix(".md") for page in PAGES if examples(page)}
    assert names == here | {"openai", "server", "sharding", "structured", "tunix"}


def test_the_readme(tiny, capsys):
    names = run_page("README.md", tiny)
    question = ids_of("u:Why is the sky blue?\na:")
    assert capsys.readouterr().out == text_of(
        oracle.decode(golden().target, question, names["params"])
    )


def test_the_library(tiny, capsys):
    names = run_page("docs/library.md", tiny)
    question = ids_of("u:Name three rivers.\na:")
    answer = text_of(oracle.decode(golden().target, question, names["params"]))
    assert capsys.readouterr().out.count(answer) == 2
    assert names["out"].lengths.tolist() == [32, 32]


def test_your_own_loop(tiny):
    names = run_page("docs/loops.md", tiny)
    np.testing.assert_allclose(names["logprobs"], names["out"].logprobs, atol=1e-4)
    assert 0 < optax.tree.norm(names["head_gradient"]) < np.inf
    greedy = SamplingParams(temperature=0, max_tokens=8)
    (result,) = names["llm"].generate({"prompt_token_ids": PROMPTS[0]}, greedy)
    assert result.outputs[0].token_ids == oracle.decode(names["target"], PROMPTS[0], greedy)
    assert not np.array_equal(names["target"].norm.gain, golden().target.norm.gain)


def test_loading(tiny):
    assert run_page("docs/targets.md", tiny)["target"].config == golden().target.config
    assert run_page("docs/heads.md", tiny)["head"].config == golden().head.config


def test_jaxs_own_cache(monkeypatch):
    """Its hits are tested in `tests/compile`, in processes of their own."""
    settings, case = {}, golden()
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    rollout = run_page("docs/compile-cache.md", {})["rollout"]
    monkeypatch.undo()
    assert settings.keys() < jax.config.values.keys()
    inputs = np.int32(PROMPTS), np.int32([4, 2]), jax.random.key(0)
    assert rollout.eval_shape(case.target, case.head, *inputs).shape == (2, 64)
