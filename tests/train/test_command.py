"""`eaglejax train` on a tiny model: its flags, and what it refuses."""

import ctypes
import json
import shutil
from contextlib import suppress
from functools import partial
from itertools import count, islice, repeat
from pathlib import Path
from random import Random
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from safetensors import safe_open

from eaglejax.checkpoint.load import load_target
from eaglejax.cli import main
from eaglejax.cli.train import train
from eaglejax.draft.loading.load import load_head, read_head
from eaglejax.draft.loading.locate import named_target
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.tokenizer.tokenizer import load_tokenizer
from eaglejax.train import evaluate, loop, run
from eaglejax.train.checkpoints import Checkpoints
from eaglejax.train.data.conversations import ConversationGenerator
from eaglejax.train.data.corpus import Corpus
from eaglejax.train.data.generate import ROWS, Task, conversations
from eaglejax.train.data.recorder import Recorder
from eaglejax.train.export.output import Output, claim_output
from eaglejax.train.job import Job
from eaglejax.train.methods.recipe import choose_aux_layers
from tests.models.folders import refused
from tests.train.chat_model import CONTEXT, END, TEMPLATE, write_chat_model

BUDGETS = {"corpus_tokens": 1, "train_steps": 1}
ANSWER = list(range(10, 20)) * 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_chat_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def narrow(model, tmp_path_factory):
    """The folder of a narrow head, trained on given answers against the clock."""
    folder = tmp_path_factory.mktemp("narrow")
    answer = {"from": "gpt", "value": " ".join(f"w{token}" for token in ANSWER)}
    records = [{"conversations": [{"from": "human", "value": "w7"}, answer]}] * 3
    (folder / "data.json").write_text(json.dumps([*records, "w8 " * CONTEXT, "w9"]))
    command = f"train --model {model} --output {folder} --data {folder}/data.json"
    assert main.run([*command.split(), "--head-width", "12", "--train-minutes", "0.01"]) == 0
    return folder


def test_a_head_of_another_width_trains_on_the_given_answers(model, narrow):
    assert load_head(narrow, load_target(model)).config.hidden_size == 12
    assert (narrow / "training.png").read_bytes().startswith(b"\x89PNG")
    assert str(narrow) not in (narrow / "README.md").read_text()
    with safe_open(narrow / "work/corpus/0000001.safetensors", "numpy") as file:
        source = json.loads(file.metadata()["eaglejax"])["source"]
    given, *_, too_long, bare = Corpus(narrow / "work/corpus", source).entries
    assert given.answer().tolist() == [*ANSWER, END]
    assert "data.json, line 1: skipped, as the prompt" in (narrow / "work/skipped.txt").read_text()
    assert too_long.length == 0
    assert bare.read().tokens[:4].tolist() == [2, 9, 1, 3]


def test_training_goes_on_from_a_head_and_replaces_it(model, narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)  # slow, and done above
    folder, target = shutil.copytree(narrow, tmp_path / "head"), load_target(model)
    flags = {"from_head": str(folder), "layout": "eaglejax", "overwrite": True}
    train(folder, model, data=narrow / "data.json", train_steps=2, **flags)
    assert not (folder / "model.safetensors").exists()
    before, after = (np.asarray(load_head(f, target).fc.weight[...]) for f in (narrow, folder))
    assert 0 < np.linalg.norm(after - before) < 0.02 * np.linalg.norm(before)


def test_what_is_uploaded_names_neither_the_data_nor_a_path(model, narrow):
    card = (narrow / "README.md").read_text()
    assert f"--model {Path(model).name} --output DIR --data FILE " in card
    assert (narrow / ".gitignore").read_text() == "work/\n"
    written = [path for path in narrow.rglob("*") if path.is_file()]
    with_paths = [path for path in written if bytes(narrow.parent) in path.read_bytes()]
    assert with_paths == [narrow / "work/target.txt"]


def test_a_model_is_named_as_others_know_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for folder in ("private/models--org--name/snapshots/0abc", "private/head"):
        (tmp_path / folder).mkdir(parents=True)
    job = Job("~/private/models--org--name/snapshots/0abc", tmp_path, from_head="~/private/head")
    assert job.command == "eaglejax train --model org/name --output DIR --from-head HEAD"
    assert run._verifier("~/private/head", Mock(folder=tmp_path))["name_or_path"] is None


def test_a_head_finds_its_local_target_and_never_a_namesake(model, narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train_step", lambda state, *_: (state, 1.0))  # slow to compile
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)
    shutil.copytree(model, tmp_path / Path(model).name)
    train(head := tmp_path / "head", model, data=narrow / "data.json", train_steps=1)
    assert "speculators_config" in json.loads((head / "config.json").read_text())
    assert named_target(head) == model
    shutil.rmtree(head / "work")
    assert named_target(head) is None
    with refused("is a draft head"):
        load_models(EngineArgs(head))
    assert load_models(EngineArgs(model, {"model": str(head)})).head is not None


def test_the_card_counts_all_but_the_borrowed_embedding(model, narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train_step", lambda state, *_: (state, 1.0))  # slow to compile
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)
    train(tmp_path, model, data=narrow / "data.json", train_steps=1)
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        own = set(file.keys()) - {"embed_tokens.weight", "d2t", "t2d"}
        stored = sum(file.get_tensor(name).size for name in own)
    card = (tmp_path / "README.md").read_text()
    assert f"{stored:,} parameters (not counting the embedding)" in card
    assert read_head(tmp_path, load_target(model))[1].parameters == stored


def test_a_head_left_unpublished_goes_only_to_its_own_command(model, narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "train_step", lambda state, *_: (state, 1.0))  # slow to compile
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)
    shutil.copytree(narrow / "work", tmp_path / "work")
    command = partial(train, tmp_path, model, data=narrow / "data.json", train_steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "publish", lambda output: None)
        command(head_width=12)
    with refused("from a run with other flags"):
        command(head_width=8)
    assert not (tmp_path / "config.json").exists()
    monkeypatch.delattr(loop, "train_step")  # no step is taken again
    command(head_width=12, layout="eaglejax")
    assert (tmp_path / "eaglejax.json").exists()
    assert load_head(tmp_path, load_target(model)).config.hidden_size == 12


def test_without_work_only_an_unedited_card_makes_a_head_replaceable(narrow, tmp_path):
    folder = shutil.copytree(narrow, tmp_path / "head", ignore=shutil.ignore_patterns("work"))
    Output(folder, overwrite=True).check_replaceable()
    with (folder / "README.md").open("a") as card:
        card.write("My own results.\n")
    with refused("README.md", "which training did not write"):
        Output(folder, overwrite=True).check_replaceable()


def test_a_corpus_from_another_chat_template_is_refused(model, narrow, tmp_path):
    edited = shutil.copytree(model, tmp_path / "model")
    settings = json.loads((edited / "tokenizer_config.json").read_text())
    settings["chat_template"] = "w9 " + TEMPLATE
    (edited / "tokenizer_config.json").write_text(json.dumps(settings))
    shutil.copytree(narrow / "work", tmp_path / "head/work")
    with refused("another model, tokenizer"):
        train(tmp_path / "head", str(edited), data=narrow / "data.json", head_width=12)


def test_a_smaller_budget_ends_a_run_that_stopped_before_any_evaluation(
    model, narrow, tmp_path, monkeypatch
):
    save = Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "train_step", lambda state, *_: (state, 1.0))  # slow to compile
    monkeypatch.setattr(evaluate, "acceptance_length", lambda *_: 0.0)
    shutil.copytree(narrow / "work", tmp_path / "work")
    command = partial(train, tmp_path, model, data=narrow / "data.json", head_width=12)
    with pytest.raises(KeyboardInterrupt):
        command(train_steps=1000)
    command(train_steps=1)
    assert "| Steps | 1," in (tmp_path / "README.md").read_text()


def test_recorded_states_are_those_of_the_final_text(model):
    """Rows are reused and prompts rewritten, so a stale state would be easy to keep."""
    target = load_target(model, "float32")
    layers = choose_aux_layers(target.config)
    generator = ConversationGenerator(load_tokenizer(Path(model)), CONTEXT, [END])
    parts = map(Task, count(), repeat(generator.self_chat))
    stream = conversations(Recorder(target, layers, ROWS, CONTEXT), generator.tokenizer, parts)
    written = list(islice(stream, 2 * ROWS))

    tokens = np.stack([np.pad(each.tokens, (0, CONTEXT - len(each.tokens))) for each in written])
    states = jax.jit(lambda target: target.states(tokens).features(layers))(target)
    for each, true in zip(written, np.asarray(states), strict=True):
        known = len(each.tokens) - 1  # the last token was written, but never run
        np.testing.assert_allclose(np.float32(each.features[:known]), true[:known], 0.01, 1e-3)
    assert any(each.tokens[-1] == END for each in written)


def test_a_second_turn_holds_the_first_and_is_trained_on_from_its_answer(model):
    generator, seconds = ConversationGenerator(load_tokenizer(Path(model)), 512, [END]), 0
    for number in range(60):
        turns = generator.self_chat(Random(number))
        requests = [next(turns)]
        with suppress(StopIteration):
            while True:
                requests.append(turns.send(" w7"))
        if (start := requests[-1].first_answer) is not None:
            seconds += 1
            assert requests[-1].prompt[start - 1 : start + 3] == [3, 7, END, 2]  # as in TEMPLATE
            assert len(requests[-1].prompt) + requests[-1].max_tokens == start + 320
    assert 0 < seconds < 20


def test_a_model_with_no_chat_template_gets_a_plain_one(tmp_path):
    generator = ConversationGenerator(
        load_tokenizer(write_chat_model(tmp_path, None)), CONTEXT, [END]
    )
    assert generator.opening() == "User: "


def test_a_head_is_not_overwritten_unasked(model, narrow):
    with refused("already holds config.json", "--overwrite"):
        train(narrow, model, **BUDGETS)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "eaglejax.json", "config.json"]
)
def test_what_cannot_be_read_is_never_overwritten(model, tmp_path, name):
    (tmp_path / name).write_text("precious")
    with refused("not a head, or a damaged one"):
        train(tmp_path, model, **BUDGETS, overwrite=True)
    assert (tmp_path / name).read_text() == "precious"


@pytest.mark.parametrize("overwrite", [False, True])
def test_no_target_is_ever_overwritten(model, tmp_path, overwrite):
    for target in (str(write_chat_model(tmp_path)), model):
        with refused("holds a model that is not a head"):
            train(tmp_path, target, **BUDGETS, overwrite=overwrite)


def test_no_adapter_is_ever_overwritten(model, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with refused("holds a model that is not a head"):
        train(tmp_path, model, **BUDGETS, overwrite=True)


def test_a_record_that_the_template_refuses_is_named_before_any_work(tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    model, data = write_chat_model(tmp_path / "model", strict + TEMPLATE), tmp_path / "data.jsonl"
    data.write_text('"w7"\n' * 200 + '{"messages": [{"role": "system", "content": "w8"}]}')
    with refused("line 201", "No system"):
        train(tmp_path / "head", str(model), data=data, train_steps=1)
    assert not (tmp_path / "head/work/corpus").exists()


def test_a_template_that_leaves_no_room_for_prompts_is_refused(tmp_path):
    model = write_chat_model(tmp_path / "model", "w7 " * 19 + TEMPLATE)
    with refused("opens with 20 tokens", "--max-length below 34"):
        train(tmp_path / "head", str(model), max_length=33, **BUDGETS)


def test_a_config_file_names_the_target(model, tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr(run, "_make_head", lambda job, plan, output: plans.append(plan))
    monkeypatch.setattr(Output, "publish", lambda output: None)
    config = tmp_path / "config.yaml"
    config.write_text(f"model: {model}\ndtype: float32\n")
    train(tmp_path / "head", config=str(config), dtype="bfloat16")
    assert plans[0].target.config.dtype == "bfloat16"


@pytest.mark.parametrize("line", ["max_num_seqs: 4", "seed: 1", "speculative_config: null"])
def test_a_setting_that_training_would_ignore_is_refused(model, tmp_path, line):
    (config := tmp_path / "config.yaml").write_text(f"model: {model}\n{line}\n")
    with refused(f"no use for {line.split(':')[0]}", f"--model {model}"):
        train(tmp_path / "head", config=str(config))
    assert not (tmp_path / "head").exists()


def test_data_with_no_answer_left_is_one_line_and_status_2(model, tmp_path, capsys):
    record = {"prompt": "w8 " * CONTEXT, "completion": "w9"}
    (data := tmp_path / "data.jsonl").write_text(f"{json.dumps(record)}\n" * 12)
    flags = ["--model", model, "--data", str(data), "--output", str(tmp_path / "head")]
    assert main.run(["train", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "12 of 12 answers skipped, as the prompt leaves no room" in line
    assert "line 10 and 2 more" in line


def test_a_head_that_can_say_nothing_of_the_answers_is_refused():
    plan = Mock(existing=Mock(target_ids=np.array([7, 8])))
    with refused("can draft no token"):
        run._begin(plan, [Mock(answer=lambda: np.array([9, END]))], Mock())


@pytest.mark.parametrize("name", ["checkpoints", "scratch", "ready"])
def test_a_users_own_work_folder_is_left_alone(model, tmp_path, name):
    (tmp_path / "work" / name).mkdir(parents=True)
    with refused(f"work/{name} is not from a training run"):
        train(tmp_path, model, **BUDGETS, overwrite=True)


def test_two_runs_cannot_share_a_folder(model, tmp_path):
    with claim_output(tmp_path, overwrite=False), refused("another run"):
        train(tmp_path, model, **BUDGETS)


def test_a_library_that_fails_to_load_is_not_blamed_on_the_folder(tmp_path):
    with pytest.raises(OSError, match="absent"), claim_output(tmp_path, overwrite=False):
        ctypes.CDLL(tmp_path / "absent.so")


def test_the_output_must_be_a_folder(model, tmp_path):
    (tmp_path / "file").touch()
    with refused("cannot write to"):
        train(tmp_path / "file", model, **BUDGETS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"train_minutes": float("nan")}, "--train-minutes"),
        ({"corpus_minutes": 0}, "--corpus-minutes"),
        ({"train_steps": -1}, "--train-steps"),
        ({"max_length": 3}, "--max-length"),
        ({"dtype": "int8"}, "dtype"),
        ({"regenerate": True}, "needs --data"),
        ({"from_head": "a", "head_width": 8}, "leave out --head-width"),
        ({"layout": "specforg"}, "did you mean 'specforge'"),
        ({"layout": "specforge"}, "cannot hold a head with aux layers"),
        ({"tensor_parallel_size": 1000}, "but JAX sees"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(model, tmp_path, flags, cause):
    with refused(cause):
        train(tmp_path, model, **flags)


def test_beside_a_float16_target_a_head_learns_in_bfloat16(model, narrow, tmp_path):
    job = Job(model=model, output=tmp_path, from_head=str(narrow), dtype="float16")
    plan = run._plan(job)
    assert (plan.target.config.dtype, plan.config.dtype) == ("float16", "bfloat16")
    assert plan.existing.fc.weight.dtype == "bfloat16"
