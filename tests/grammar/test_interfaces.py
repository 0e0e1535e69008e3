"""`structured_outputs` as users state it: in Python, on the command line, and to both services."""

import json
import subprocess
import sys
import threading
from dataclasses import fields, replace

import pytest
from smg_grpc_proto import vllm_engine_pb2 as vllm

from benchmarks import bad_grammars
from benchmarks.structured import is_valid
from eaglejax import EaglejaxError, SamplingParams, StructuredOutputsParams
from eaglejax.cli.main import run
from eaglejax.engine.grammars import Grammars
from eaglejax.grammar.limits import COMPILE_SECONDS, COMPILES_SLOWLY
from eaglejax.grammar.messages import Failure
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.serve.client import Client
from tests.goldens import ids_of, text_of
from tests.grammar.languages import LANGUAGES
from tests.manual import ROOT, run_section
from tests.serve.servers import PATIENCE, Running, answer, status, until

GREEDY = SamplingParams(temperature=0, max_tokens=32)


@pytest.fixture
def expected(llm):
    return lambda kind: LANGUAGES[kind].decode(llm._engine.loaded.target, ids_of("Hi"), GREEDY)


@pytest.fixture
def server(llm, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Running(lambda: llm._engine) as running:
        yield running.ready()
        until(lambda: not running.open_calls() and not llm._engine.busy)


@pytest.fixture
def command(formal_settings, tmp_path, capsys):
    (tmp_path / "model.json").write_text(json.dumps(formal_settings))
    usual = ["--config", tmp_path / "model.json", "--raw", "--temperature", 0]
    return lambda *flags: (run(list(map(str, ["generate", *usual, *flags]))), *capsys.readouterr())


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "exactly one of .* it has none"),
        ({"json_object": False}, "it has none"),
        ({"regex": "a", "choice": ["a"]}, "it has regex and choice"),
        ({"json_object": "yes"}, "json_object"),
        ({"json": dict}, "model_json_schema"),
        ({"json": {"const": {1, 2}}}, "not JSON"),
        ({"json": {"maximum": float("nan")}}, "not JSON"),
        ({"regex": b"a"}, "must be a string"),
        ({"regex": "a" * (2**20 + 1)}, "at most 1,048,576 characters"),
        ({"choice": "yes"}, "list of strings"),
        ({"choice": []}, "non-empty"),
        ({"choice": [1, 2]}, "list of strings"),
        ({"choice": ["a"] * 10_001}, "at most 10,000"),
        ({"regex": "a", "disable_any_whitespace": True}, "for JSON"),
        ({"json": {}, "disable_any_whitespace": True, "whitespace_pattern": " "}, "not both"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_refused_at_once(form, cause):
    with pytest.raises(EaglejaxError, match=cause):
        StructuredOutputsParams(**form)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(EaglejaxError, match="ignore_eos conflicts"):
        SamplingParams(ignore_eos=True, structured_outputs=StructuredOutputsParams(regex="a"))
    with pytest.raises(EaglejaxError, match=r"must be an eaglejax\.StructuredOutputsParams"):
        SamplingParams(structured_outputs={"regex": "a"})


def test_a_bad_grammar_is_refused_before_any_prompt_runs(llm):
    bad = replace(GREEDY, structured_outputs=StructuredOutputsParams(regex="("))
    with pytest.raises(EaglejaxError, match=r"prompt 1: the grammar .* unclosed group"):
        llm.generate(["Hi", "Hi"], [GREEDY, bad])
    assert not llm._engine.scheduler.requests


def test_the_client_imports_neither_jax_nor_llguidance():
    code = "import sys, eaglejax.serve.client; assert not {'jax', 'llguidance'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_both_services_take_each_kind(server, expected):
    with Client(server.address) as client:
        for kind, language in LANGUAGES.items():
            deltas = client.stream("Hi", replace(GREEDY, structured_outputs=language.form))
            assert [token for delta in deltas for token in delta.token_ids] == expected(kind)
    constraints = {
        "choice": {"choice": {"choices": LANGUAGES["choice"].texts}},
        "regex": {"regex": LANGUAGES["regex"].form.regex},
        "gbnf": {"grammar": LANGUAGES["gbnf"].form.grammar},
    }
    for kind, constraint in constraints.items():
        assert answer(server.generate("Hi", **constraint)).output_ids == expected(kind)
    words = answer(server.generate("Hi", json_schema='{"enum": ["up", "down"]}'))
    assert json.loads(text_of(words.output_ids[:-1])) in ("up", "down")
    with status("INVALID_ARGUMENT", "got '{'"):  # which the tiny vocabulary lacks
        answer(server.generate("Hi", json_object=True))
    free = answer(server.generate("Hi")).output_ids
    assert answer(server.generate("Hi", json_object=False)).output_ids == free
    info = server.stub.GetServerInfo(vllm.GetServerInfoRequest())
    assert info.constrained_decoding_start == "first_token"


def test_a_bad_grammar_is_its_senders_invalid_argument(server, expected):
    calls = [
        server.generate("Hi", json_schema=bad_grammars.OVERFLOWS_THE_STACK),
        server.generate("Hi", json_schema=bad_grammars.FAILS_AS_IF_FINISHED),
        server.generate("Hi", grammar=bad_grammars.FAILS_LATER),
        server.generate("Hi", grammar=bad_grammars.FAILS_LATER, stream=True, n=2),
    ]
    good = server.generate("Hi", regex=LANGUAGES["regex"].form.regex)
    for call in calls:
        with status("INVALID_ARGUMENT", "the grammar cannot be used"):
            list(call)
    assert answer(good).output_ids == expected("regex")
    with status("INVALID_ARGUMENT", "non-empty list"):
        list(server.generate("Hi", choice={}))


def test_slow_compiles_hold_up_only_one_another(server, expected, monkeypatch):
    """Each slow grammar runs out of the first, short limit, and then compiles until released."""
    attempt, released = Grammars._try, threading.Event()

    def scripted(grammars, grammar, seconds):
        if "slow" not in repr(grammar):
            return attempt(grammars, grammar, seconds)
        if seconds == COMPILE_SECONDS:
            released.wait(PATIENCE)
        return Failure(COMPILES_SLOWLY)

    monkeypatch.setattr(Grammars, "_try", scripted)
    slow = [server.generate("Hi", regex=f"slow{i}") for i in range(10)]
    until(lambda: server.open_calls() == len(slow))
    good = server.generate("Hi", regex=f"{LANGUAGES['regex'].form.regex}()")  # not yet seen
    assert answer(good).output_ids == expected("regex")
    assert not any(call.done() for call in slow)
    released.set()
    for call in slow:
        with status("INVALID_ARGUMENT", "seconds to compile"):
            list(call)


def test_the_command_takes_flags_and_files_as_people_save_them(command, expected, tmp_path):
    def answers(kind, *flags):
        return command("Hi", *flags)[:2] == (0, text_of(expected(kind)[:-1]) + "\n")

    def saved(name, text):
        (tmp_path / name).write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
        return tmp_path / name

    schema = saved("schema.json", json.dumps(LANGUAGES["json"].form.json, indent=2))
    fixed = '{"disable_any_whitespace": true}'
    assert answers("json", "--json-schema", schema, "--structured-outputs", fixed)
    assert answers("gbnf", "--grammar", saved("words.gbnf", LANGUAGES["gbnf"].form.grammar))
    assert answers("choice", *(f"--choice={text}" for text in LANGUAGES["choice"].texts))


def test_a_records_own_constraint_wins_over_the_flag(command, expected, tmp_path):
    own = {"grammar": LANGUAGES["lark"].form.grammar, "regex": None}
    records = [{"prompt": "Hi"}, {"prompt": "Hi", "structured_outputs": own}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    _, out, _ = command(
        "--prompts", tmp_path / "in.jsonl", "--regex", LANGUAGES["regex"].form.regex
    )
    written = [json.loads(line)["token_ids"] for line in out.splitlines()]
    assert written == [expected("regex"), expected("lark")]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--regex", "a", "--json-object"], "it has json_object and regex"),
        (["--regex", "a", "--ignore-eos"], "ignore_eos conflicts"),
        (["--json-schema", "absent.json"], "cannot read absent.json"),
        (["--structured-outputs", "{"], "not JSON"),
        (["--structured-outputs", "[]"], "must be an object"),
        (["--structured-outputs", '{"regexp": "a"}'], "did you mean 'regex'"),
        (["--structured-outputs", '{"regex": "a"}', "--regex", "b"], "both state regex"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(command, flags, cause):
    code, _, errors = command("Hi", *flags)
    assert (code, errors.count("\n")) == (2, 1)
    assert cause in errors


def test_the_manuals_example_runs_and_every_field_is_documented(llm, capsys):
    names = run_section(
        "docs/library.md#structured-output", {f'eaglejax.LLM("{DEFAULT_MODEL}")': "tiny"}, tiny=llm
    )
    assert is_valid(capsys.readouterr().out, names["schema"])
    page = (ROOT / "docs/library.md").read_text()
    assert [f.name for f in fields(StructuredOutputsParams) if f"`{f.name}`" not in page] == []
