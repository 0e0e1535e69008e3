"""The docs' examples. Those that need a server, a mesh or tunix run beside such tests."""

import re

import jax
import numpy as np
import optax
import pytest

from eaglejax import SamplingParams
from eaglejax.presets import DEFAULT_MODEL
from tests import oracle
from tests.goldens import golden, ids_of, text_of, write_chat_model
from tests.manual import PAGES, ROOT, examples, run_section, sections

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


def test_no_example_is_left_out():
    """Each section that has an example is named, by its link, in a test."""
    tests = "".join(file.read_text() for file in ROOT.glob("tests/*/test_*.py"))
    links = [link for page in PAGES for link in sections(page) if examples(link)]
    assert len(links) > 10
    calls = re.findall(r'(?:run_section|examples)\(\s*"([^"]+)"', tests)
    assert [link for link in links if link not in calls] == []


def test_the_readme(tiny, capsys):
    names = run_section("README.md", tiny)
    question = ids_of("u:Why is the sky blue?\na:")
    assert capsys.readouterr().out == text_of(
        oracle.decode(golden().target, question, names["params"])
    )


def test_the_quick_start(tiny, capsys):
    names = run_section("docs/quickstart.md#get-an-answer", tiny)
    question = ids_of("u:Name three rivers.\na:")
    answer = text_of(oracle.decode(golden().target, question, names["params"]))
    assert capsys.readouterr().out.startswith(f"{answer}\n[")


def test_moving_from_vllm(tiny):
    names = run_section("docs/from-vllm.md", tiny)
    prompt = ids_of("The capital of France is")
    (output,) = names["result"].outputs
    assert output.token_ids == oracle.decode(golden().target, prompt, names["params"])


def test_llm(tiny, capsys):
    names = run_section("docs/library.md#llm", tiny)
    question = ids_of("u:Name three rivers.\na:")
    answer = text_of(oracle.decode(golden().target, question, names["params"]))
    assert capsys.readouterr().out.count(answer) == 2


def test_async_llm(tiny):
    names = run_section("docs/library.md#asyncllm", tiny)
    questions = (ids_of(f"u:{text}\na:") for text in ("Name three rivers.", "Say hello."))
    plain = (oracle.decode(golden().target, question, names["params"]) for question in questions)
    assert names["answers"] == list(map(text_of, plain))


def test_generate_and_score(tiny):
    names = run_section("docs/library.md#generate", tiny)
    assert names["out"].lengths.tolist() == [32, 32]
    logprobs = run_section("docs/library.md#score", tiny, **names)["logprobs"]
    assert (logprobs < 0).tolist() == [[False, True, True, True], [False, True, False, False]]


def test_your_own_loop(tiny):
    names = run_section("docs/training.md#your-own-loop", tiny)
    np.testing.assert_allclose(names["logprobs"], names["out"].logprobs, atol=1e-4)
    assert 0 < optax.tree.norm(names["head_gradient"]) < np.inf
    greedy = SamplingParams(temperature=0, max_tokens=8)
    (result,) = names["llm"].generate({"prompt_token_ids": PROMPTS[0]}, greedy)
    assert result.outputs[0].token_ids == oracle.decode(names["target"], PROMPTS[0], greedy)
    assert not np.array_equal(names["target"].norm.gain, golden().target.norm.gain)


def test_loading(tiny):
    assert run_section("docs/models.md", tiny)["target"].config == golden().target.config
    assert run_section("docs/drafters.md", tiny)["head"].config == golden().head.config


def test_jaxs_own_cache(monkeypatch):
    """Its hits are tested in `tests/compile`, in processes of their own."""
    settings, case = {}, golden()
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    rollout = run_section("docs/settings.md#the-compile-cache", {})["rollout"]
    monkeypatch.undo()
    assert settings.keys() < jax.config.values.keys()
    inputs = np.int32(PROMPTS), np.int32([4, 2]), jax.random.key(0)
    assert rollout.eval_shape(case.target, case.head, *inputs).shape == (2, 64)
