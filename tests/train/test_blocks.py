"""Training DFlash and DSpark heads."""

import json
import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import eaglejax
from eaglejax import SamplingParams
from eaglejax.cli import main
from eaglejax.draft.loading.load import load_head
from eaglejax.tokenizer.tokenizer import load_tokenizer
from eaglejax.train import evaluate, job, run
from eaglejax.train.checkpoints import Checkpoints
from eaglejax.train.data.corpus import Conversation, LaneShape, pack
from eaglejax.train.export.formats import export_head
from eaglejax.train.job import choose_layout
from eaglejax.train.loss import count_accepted, needed_layers
from eaglejax.train.methods.recipe import HeadSizes
from tests import oracle
from tests.draft.block_cases import DEPTH, TARGET_TENSORS, named
from tests.draft.head_oracle import Weights, target_states
from tests.goldens import golden
from tests.models.folders import VOCAB, refused
from tests.train.chat_model import CONTEXT, write_chat_model

TEXT = np.random.default_rng(0).integers(0, VOCAB, 16).tolist()
ANSWER_START = 9


def expected_loss(case):
    """Each anchor's block alone, as in decoding. Only tokens that the head can say count."""
    target, total = Weights(TARGET_TENSORS), 0.0
    labels = target.linear("lm_head", target_states(target, TEXT)[1])[:, case.ids]
    for length in range(2, len(TEXT)):
        rate = case.rater(TEXT[:length])
        for place in range(max(length, ANSWER_START), min(length + DEPTH, len(TEXT))):
            wanted, found = map(oracle.log_softmax, (labels[place - 1], rate(TEXT[length:place])))
            total -= (
                (TEXT[place] in case.ids) * np.exp((length - place) / 4) * np.exp(wanted) @ found
            )
    return total / (len(TEXT) - ANSWER_START)


@pytest.mark.parametrize("name", ["DSpark of speculators", "DFlash with scales"])
def test_head_loss_scores_the_drafts_that_decoding_would_make(name, tmp_path):
    case = named(name)
    target, head = case.load(tmp_path)
    graph, weights, rest = nnx.split(head, nnx.Param, ...)
    ids, mask = np.int32([TEXT]), np.arange(len(TEXT))[None] >= ANSWER_START
    loss, gradients = jax.jit(
        jax.value_and_grad(
            lambda weights: eaglejax.head_loss(
                nnx.merge(graph, weights, rest), target, ids, mask, DEPTH
            )
        )
    )(weights)
    assert loss == pytest.approx(expected_loss(case), rel=1e-4)

    random, step = np.random.default_rng(0), 1e-4
    direction = {
        name: random.normal(size=x.shape) * (x.dtype == np.float32)
        for name, x in case.tensors.items()
    }
    ahead, behind = (
        expected_loss(
            replace(
                case,
                tensors={
                    name: x + sign * step * direction[name] if x.dtype == np.float32 else x
                    for name, x in case.tensors.items()
                },
            )
        )
        for sign in (1, -1)
    )
    slope = sum(
        np.vdot(x[...], direction[".".join(map(str, path))])
        for path, x in nnx.to_flat_state(gradients)
    )
    assert slope == pytest.approx((ahead - behind) / (2 * step), rel=1e-2)


def test_a_packed_conversation_sees_nothing_of_its_neighbour():
    case = golden("dspark-deepspec")
    layers, expected = needed_layers(case.head.config, case.target.config), case.prompts[0]
    prompt, drafts = expected["prompt_token_ids"], expected["drafts"][0]

    def conversation(tokens, prompt_length):
        features = case.target.states(np.int32([tokens])).features(layers)[0]
        return Conversation(np.int32(tokens), np.asarray(features), prompt_length)

    text = [*prompt, expected["token_ids"][0], *drafts]
    stranger = conversation(text[::-1], len(text))
    batch = pack([[stranger, conversation(text, len(prompt) + 1)]], LaneShape(64, 8))
    accepted, tried = jax.jit(count_accepted, static_argnums=3)(case.head, case.target, batch, 5)
    assert accepted[-1] == tried[-1] == 1  # the text is the upstream head's own chain


@pytest.mark.parametrize(
    ("name", "kind"), [("dflash2-original", "DFlash 2"), ("peagle-speculators", "P-EAGLE")]
)
def test_other_parallel_heads_are_refused(name, kind):
    with refused(f"{kind} heads cannot be trained"):
        eaglejax.head_loss(golden(name).head, golden(name).target, [[1, 2, 3]], [[1, 1, 1]])


def test_head_loss_trains_the_whole_block_by_default():
    case, ids = golden("dflash-original"), np.arange(1, 13)[None]
    loss = partial(eaglejax.head_loss, case.head, case.target, ids, np.ones_like(ids))
    assert loss() == loss(steps=5) > loss(steps=3)


def test_more_steps_than_the_block_has_are_refused():
    case = golden("dflash-original")
    with refused("drafts at most 5"):
        eaglejax.head_loss(case.head, case.target, [[1, 2, 3]], [[1, 1, 1]], steps=6)


@pytest.mark.parametrize("name", ["DFlash of DeepSpec", "DSpark of speculators"])
def test_a_published_head_goes_back_out_in_the_speculators_layout(name, tmp_path):
    case = named(name)
    copies = {
        "embed_tokens.weight": TARGET_TENSORS["model.embed_tokens.weight"],
        "lm_head.weight": TARGET_TENSORS["lm_head.weight"],
    }
    is_deepspec = "embed_tokens.weight" in case.tensors
    target, stored = replace(case, tensors=case.tensors | (copies if is_deepspec else {})).load(
        tmp_path
    )
    head = run._existing_head(str(tmp_path / "head"), None, target)
    export_head(
        head, target, tmp_path / "out", choose_layout("auto", head.config, target.config), {}
    )
    assert "speculators_config" in json.loads((tmp_path / "out/config.json").read_text())
    borrowing = {"own_embedding": False, "own_output": not is_deepspec, "fixed_window": True}
    assert load_head(tmp_path / "out", target).config == replace(stored.config, **borrowing)


@pytest.mark.parametrize(
    ("name", "layout", "cause"),
    [
        ("DFlash of DeepSpec", "speculators", "its own embedding"),
        ("JetSpec", "speculators", "causal layers"),
        ("DFlash with scales", "speculators", "a window that follows each row"),
        ("DSpark in place", "specforge", "DSpark's block"),
    ],
)
def test_a_layout_that_would_change_a_head_is_refused(name, layout, cause, tmp_path):
    target, _ = named(name).load(tmp_path)
    with refused(cause):
        choose_layout(
            layout, run._existing_head(str(tmp_path / "head"), None, target).config, target.config
        )


@pytest.fixture
def teach(tmp_path, monkeypatch):
    """`teach(folder, flags)` runs the command on one answer. It gives the head that is written."""
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)  # slow to compile
    # As with a real target, the head drafts only some tokens, and has the target's rows for them.
    monkeypatch.setattr(job, "HeadSizes", partial(HeadSizes, draft_vocab_size=32))
    model = write_chat_model(tmp_path / "model")
    target, text = eaglejax.load_target(model), [2, 7, 1, 3]
    text += oracle.decode(target, text, SamplingParams(temperature=0, max_tokens=20), CONTEXT)
    record = {"prompt": "w7", "completion": load_tokenizer(model).decode(text[4:])}
    (tmp_path / "data.json").write_text(json.dumps([record] * 4))

    def teach(folder, flags):
        command = f"train --model {model} --output {folder} --data {tmp_path}/data.json {flags}"
        assert main.run(command.split()) == 0
        return load_head(folder, target)

    return teach


@pytest.mark.parametrize("method", ["dspark", pytest.param("dflash", marks=pytest.mark.exhaustive)])
def test_the_command_teaches_a_new_head_an_answer(method, teach, tmp_path):
    folder = tmp_path / "head"
    config = teach(folder, f"--method {method} --head-drafts 3 --train-steps 150").config
    assert (config.method, config.longest_draft, config.draft_vocab_size) == (method, 3, 32)
    shares = re.search(r"each draft in turn \| (.*) \|", (folder / "README.md").read_text())[1]
    assert min(map(float, re.findall(r"[\d.]+", shares))) > 50


@pytest.mark.exhaustive
def test_a_stopped_run_resumes_to_the_same_head(teach, tmp_path, monkeypatch, capsys):
    flags, save = "--method dspark --train-steps 10", Checkpoints.save
    teach(tmp_path / "whole", flags)

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        with pytest.raises(AssertionError):
            teach(tmp_path / "stopped", flags)
    teach(tmp_path / "stopped", flags)
    assert "from step 2" in capsys.readouterr().err
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "stopped"))
    assert whole.read_bytes() == resumed.read_bytes()


@pytest.mark.exhaustive
def test_training_goes_on_from_a_block_head(teach, tmp_path):
    first = teach(tmp_path / "first", "--method dspark --train-steps 10")
    second = teach(tmp_path / "second", f"--from-head {tmp_path}/first --train-steps 2")
    assert second.config == first.config
    for layer in (lambda head: head.fc, lambda head: head.markov_head.markov_w2):
        before, after = (np.float32(layer(head).weight[...]) for head in (first, second))
        assert 0 < np.linalg.norm(after - before) < 0.2 * np.linalg.norm(before)
