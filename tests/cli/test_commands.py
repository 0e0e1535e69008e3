import io
import json
import logging
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import pytest

from eaglejax import LLM, SamplingParams, load_target, progress
from eaglejax.cli.main import run
from eaglejax.cli.terminal import notes
from eaglejax.engine import loading
from eaglejax.engine.engine import Engine
from tests import oracle
from tests.goldens import GOLDEN, golden, ids_of, overflowing_at, text_of
from tests.manual import ROOT

CHAIN = {"model": str(GOLDEN / "eagle3-original/head"), "num_speculative_tokens": 3}
GREEDY = ["--temperature", 0, "--max-tokens", 24]


@pytest.fixture
def model(chat_model):
    """The same shapes for every command, so that the programs compile once."""
    sizes = ["--max-num-seqs", 2, "--max-num-batched-tokens", 6, "--num-blocks", 16]
    return ["--model", chat_model, "--speculative-config", json.dumps(CHAIN), *sizes]


def with_flags(model, *flags):
    """`model`'s flags and then these. Its head makes way for another, as two are refused."""
    if "--speculative-config" in flags:
        place = model.index("--speculative-config")
        model = model[:place] + model[place + 2 :]
    return [*model, *flags]


def answer(prompt, temperature=0, max_tokens=24, seed=0):
    params = SamplingParams(temperature=temperature, max_tokens=max_tokens, seed=seed)
    return text_of(oracle.decode(golden().target, ids_of(prompt), params))


def test_generate_streams_with_or_without_the_chat_template(command, model):
    assert command("generate", "Hi", *model, *GREEDY)[:2] == (0, answer("u:Hi\na:") + "\n")
    assert command("generate", "--prompt", "Hi", "--raw", *model, *GREEDY)[1] == answer("Hi") + "\n"


def test_compare_shows_the_answer_with_its_drafts_coloured_and_then_the_race(command, model):
    status, out, _ = command(
        "generate", "Hi", "--compare", "--color", *model, "--max-tokens", 24, "--seed", 3
    )
    assert status == 0
    assert "\x1b[32m" in out
    assert re.sub(r"\x1b\[\d+m", "", out).startswith(answer("u:Hi\na:", 1, seed=3))
    assert float(re.search(r"Acceptance length +([\d.]+)", out)[1]) > 1.2
    assert re.search(r"Speed-up +[\d.]+x", out)
    assert re.search(r"Same tokens +yes", out)


def test_generate_answers_a_json_lines_file_in_order(command, model, tmp_path):
    records = [
        {"id": 7, "Prompt": "Hi", "text": "kept", "input_text": "too"},
        {"messages": [{"role": "system", "content": "Be"}], "max_tokens": 3},
        {"prompt_token_ids": ids_of("abc"), "logprobs": 1},
    ]
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    files = ["--prompts", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    assert command("generate", *files, *model, *GREEDY)[:2] == (0, "")
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = [answer("u:Hi\na:"), answer("s:Be\na:", max_tokens=3), answer("abc")]
    assert [record["text"] for record in written] == expected
    assert written[0].items() >= {"id": 7, "input_input_text": "kept", "input_text": "too"}.items()
    assert len(written[2]["logprobs"]) == 24


def test_generate_answers_a_text_file_line_for_line(command, model, tmp_path):
    (tmp_path / "in.txt").write_bytes("Hi\r\n\r\ncafé\r\n".encode("utf-8-sig"))
    files = ["--prompts", tmp_path / "in.txt", "--output", tmp_path / "out.TXT"]
    assert command("generate", *files, "--raw", *model, *GREEDY)[0] == 0
    expected = [answer(text).replace("\\", "\\\\").replace("\n", "\\n") for text in ("Hi", "café")]
    assert (tmp_path / "out.TXT").read_text().splitlines() == expected


def test_seed_is_each_requests_on_the_command_line_and_the_engines_in_a_config(
    command, model, tmp_path
):
    (prompts := tmp_path / "in.csv").write_text("prompt,seed\nHi,\nHi,\nHi,4\n")
    (config := tmp_path / "config.yaml").write_text("seed: 3")

    def texts(*flags):
        out = command("generate", "--prompts", prompts, "--max-tokens", 24, *model, *flags)[1]
        return [json.loads(line)["text"] for line in out.splitlines()]

    three, four = (answer("u:Hi\na:", 1, seed=seed) for seed in (3, 4))
    assert texts("--seed", 3) == [three, three, four]
    first, second, own = texts("--config", config)
    assert texts("--config", config) == [first, second, four]
    assert (first != second, own) == (True, four)


def test_a_bad_record_is_named_by_its_line_and_nothing_is_lost(command, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('"Hi"\n\n{"prompt": ""}\n')
    (tmp_path / "out").write_text("earlier")
    files = ["--prompts", tmp_path / "in.jsonl", "--output", tmp_path / "out", "--overwrite"]
    status, _, err = command("generate", *files, *model)
    assert (status, err) == (2, f"eaglejax: {tmp_path}/in.jsonl, line 3: the prompt is empty\n")
    assert (tmp_path / "out").read_text() == "earlier"
    same = ["--prompts", tmp_path / "out", "--output", tmp_path / "out", "--overwrite"]
    assert "would overwrite" in command("generate", *same, *model)[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out"]


def test_an_output_is_replaced_only_when_asked(command, model, tmp_path):
    (out := tmp_path / "out.jsonl").write_text("earlier")
    status, _, err = command("generate", "Hi", "--output", out, "--model", "./never-loaded")
    assert (status, "add --overwrite" in err, out.read_text()) == (2, True, "earlier")
    assert command("generate", "Hi", "--output", out, "--overwrite", *model, *GREEDY)[0] == 0
    assert json.loads(out.read_text())["text"] == answer("u:Hi\na:")


def test_chat_remembers_until_cleared_and_outlives_an_overlong_message(command, model, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\n{'x' * 600}\nGo\n/clear\nHi\n"))
    status, out, err = command("chat", *model, "--temperature", 0, "--max-tokens", 6)
    first = answer("u:Hi\na:", max_tokens=6)
    kept = first.replace("\ufffd", "")  # the tiny tokenizer has no bytes for it
    second = answer(f"u:Hi\na:{kept}\nu:Go\na:", max_tokens=6)
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert "too long" in err


@pytest.mark.parametrize("word", ["exit", "Quit", "/exit"])
def test_chat_greets_a_person_and_knows_its_commands(command, model, monkeypatch, word):
    monkeypatch.setattr("sys.stdin", typed := io.StringIO(f"/help\n{word}\nHi\n"))
    typed.isatty = lambda: True
    status, out, err = command("chat", *model)
    assert (status, out, typed.read()) == (0, "> > ", "Hi\n")
    assert re.search(rf"Chatting with {re.escape(str(model[1]))}.*/help.*/clear +forget", err, re.S)


def test_a_long_wait_shows_the_held_lines_in_order(capsys):
    notes.listen()
    progress.log.info("loading it")
    assert not capsys.readouterr().err
    progress.log.info("still loading it", extra={"seconds": 10})
    assert capsys.readouterr().err == "loading it\nstill loading it\n"


@pytest.fixture
def noisy_steps(monkeypatch):
    """Every step reports progress, as one that compiles does."""
    step = Engine.step

    def noisy(engine):
        with progress.reported("compiling a step"):
            step(engine)

    monkeypatch.setattr(Engine, "step", noisy)


@pytest.mark.parametrize("arguments", [["generate", "Hi"], ["chat"]])
def test_progress_comes_before_an_answer_and_the_log_after_it(
    model, noisy_steps, monkeypatch, arguments
):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda e: (loading.log.warning("a note"), step(e)))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    with redirect_stdout(screen := io.StringIO()), redirect_stderr(screen):
        assert run(list(map(str, [*arguments, *model, *GREEDY]))) == 0
    before, after = screen.getvalue().split(answer("u:Hi\na:") + "\n")
    assert "compiling a step\n" in before
    assert set(after.splitlines()) == {"a note"}


def test_a_stream_from_the_library_has_no_progress_inside_it(chat_model, noisy_steps, caplog):
    caplog.set_level(logging.INFO, "eaglejax")
    with LLM(chat_model, CHAIN, max_num_seqs=2, max_num_batched_tokens=6, num_blocks=16) as llm:
        stream = llm.stream("Hi", SamplingParams(temperature=0, max_tokens=24))
        first = next(stream).text
        assert "compiling a step" in caplog.messages
        caplog.clear()
        assert first + "".join(delta.text for delta in stream) == answer("Hi") != first
    assert not caplog.messages


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_bar_is_drawn_unless_the_answers_go_to_the_terminal(
    command, model, monkeypatch, tmp_path, on_terminal
):
    (tmp_path / "in.txt").write_text("Hi\nGo\n")
    monkeypatch.setenv("FORCE_COLOR", "1")  # rich then takes standard error for a terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: on_terminal)
    _, out, err = command("generate", "--prompts", tmp_path / "in.txt", *model, *GREEDY)
    assert (len(out.splitlines()), "Generating" in err) == (2, not on_terminal)


def test_chat_outlives_logits_that_are_not_finite(command, model, monkeypatch):
    broken = partial(overflowing_at, *ids_of("#"))
    monkeypatch.setattr(
        loading, "load_target", lambda *given, **named: broken(load_target(*given, **named))
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("#\nHi\n"))
    status, out, err = command("chat", *model, "--temperature", 0, "--max-tokens", 6)
    assert (status, out) == (0, answer("u:Hi\na:", max_tokens=6) + "\n")
    assert "logits for the prompt are not finite" in err
    assert command("generate", "#", *model, *GREEDY)[:2] == (2, "")


def test_bench_reports_the_golden_acceptance(command, model, tmp_path):
    prompts = [*golden().prompts, golden().prompts[0]]
    lines = [json.dumps({"prompt_token_ids": prompt["prompt_token_ids"]}) for prompt in prompts]
    (tmp_path / "p.jsonl").write_text("\n".join(line for line in lines for _ in range(2)))
    flags = ["--prompts", tmp_path / "p.jsonl", "--every", 2, "--max-tokens", 45, *model]
    status, out, _ = command("bench", *flags, "--concurrency", 1, "--concurrency", 2, "--json")
    report = json.loads(out)
    accepted = []
    for prompt in prompts:
        left = 44
        for count in prompt["accepted"]:
            accepted += [min(count, left)] if left > 0 else []
            left -= count + 1
    alone, paired = report["results"]
    assert (status, report["equal"]) == (0, True)
    assert [(row["concurrency"], row["pairs"]) for row in (alone, paired)] == [(1, 5), (2, 5)]
    assert alone["acceptance"]["tokens_per_round"] == pytest.approx(5 * 44 / len(accepted))
    shares = [sum(count > depth for count in accepted) / len(accepted) for depth in range(3)]
    assert alone["acceptance"]["by_position"] == pytest.approx(shares)
    speeds = [alone[kind]["tokens_per_second"] for kind in ("speculative", "plain")]
    assert alone["speedup"] == pytest.approx(speeds[0] / speeds[1])
    table = command("bench", *flags, "--pairs", 6)[1]
    assert re.search(r"Timed pairs +6\s.*Same tokens +yes.*Peak memory", table, re.DOTALL)
    assert "--pairs cannot be used with" in command("bench", "--scaling", "--pairs", 6)[2]


def test_bench_scaling_compares_each_large_case_with_its_small_one(command, model, monkeypatch):
    monkeypatch.setattr("eaglejax.measure.scaling.QUEUES", (2, 6))
    monkeypatch.setattr("eaglejax.measure.scaling.CONTEXTS", (5, 50))
    queue, prompt, step = json.loads(command("bench", "--scaling", "--json", *model)[1])["scaling"]
    assert (queue["work"], prompt["sizes"]) == (3, [5, 50])
    assert 1 < step["work"] < 10 < prompt["work"]


def test_check_says_how_the_head_was_read(command, model):
    with_lookup = json.dumps({"model": CHAIN["model"], "prompt_lookup_max": 4})
    status, out, _ = command("check", *with_flags(model, "--speculative-config", with_lookup))
    assert status == 0
    for row in [
        "Kind +EAGLE-3",
        "Dialect +original",
        r"Aux layers +\[2, 5, 7\]",
        "Borrowed +embedding",
    ]:
        assert re.search(row, out)
    assert re.search(r"Accepted +\d+% \d+% \d+% by position.*\nSame as plain +yes", out)


@pytest.mark.exhaustive
def test_check_finds_the_reading_that_works(command, model, tmp_path):
    """A list converted without its shift, as some public heads have."""
    head = shutil.copytree(CHAIN["model"], tmp_path / "head", copy_function=shutil.copyfile)
    config = json.loads((head / "config.json").read_text())
    config["eagle_aux_hidden_state_layer_ids"] = [1, 4, 6]
    (head / "config.json").write_text(json.dumps(config))
    loading = ["--model", golden().target_folder, "--speculative-config", f'{{"model": "{head}"}}']
    out = command("check", *with_flags(model, *loading))[1]
    assert 'Add this to --speculative-config: {"aux_layers": [2, 5, 7]}' in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "give one prompt"),
        (["generate", ""], "the prompt is empty"),
        (["generate", "x" * 600], "too long"),
        (["generate", "Hi", "--model", "./nowhere"], "no folder"),
        (["generate", "Hi", "--temperature", "nan"], "temperature"),
        (["generate", "Hi", "--top-k", "x"], "--top-k"),
        (["generate", "Hi", "--tempreature", "1"], "--tempreature"),
        (["generate", "Hi", "--speculative-config", "{"], "must be JSON"),
        (["generate", "Hi", "--config", "qwen-4b"], "did you mean 'qwen3-4b'"),
        (["generate", "Hi", "--model", "qwen3-4b"], "give it as --config"),
        (["generate", "--prompts", "no\x1b[2Jfile"], r"cannot read no\x1b[2Jfile"),
        (["generate", "Hi", "--model", GOLDEN / "targets/qwen3"], "another target"),
        (["generate", "Hi", "--revision", "v2"], "has no revision 'v2'"),
        (["generate", "Hi", "--logprobs-mode", "raw"], "did you mean 'raw_logprobs'"),
        (["generate", "Hi", "--overwrite"], "needs --output"),
        (["generate", "Hi", "--output", "answers.csv"], "named as a table"),
        (["check", "--seed", 2**64], "seed must be"),
        (["check", "--speculative-config", "null"], "no head to check"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(command, model, arguments, message):
    status, out, err = command(arguments[0], *with_flags(model, *arguments[1:]))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("device", "compiler", "extra"), [("v6e", "libtpu", "tpu"), ("h100", "jax_plugins", "cuda")]
)
@pytest.mark.cpu_only
def test_compile_names_the_extra_that_holds_a_missing_compiler(device, compiler, extra):
    """In a process of its own, since `compile` changes JAX's settings."""
    hide = f"import sys; sys.modules[{compiler!r}] = None"
    program = f"{hide}; from eaglejax.cli.main import main; main()"
    arguments = ["compile", "--config", "smollm2-135m", "--device", device]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"`{extra}` extra" in done.stderr


def test_the_version_is_the_projects(command):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version") == (0, f"eaglejax {version}\n", "")


FULL_DISK = """
import pathlib, resource, jax
from eaglejax.cli.main import main
from eaglejax.train import checkpoints, run

def save(job):
    # Enough arrays that some are still on their way when the first fails.
    arrays = list(jax.random.uniform(jax.random.key(0), (40, 100_000)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    checkpoints.Checkpoints(job.output, "").save(arrays, checkpoints.TrainProgress(steps=1))

run.train_head = save
main()
"""


def test_a_checkpoint_that_cannot_be_written_is_one_line_and_status_2(tmp_path):
    arguments = [sys.executable, "-c", FULL_DISK, "train", "--output", tmp_path]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert f"eaglejax: cannot write {tmp_path}" in done.stderr
