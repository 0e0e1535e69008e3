"""The server's settings in a config file, and its log's form."""

import logging
import re
from pathlib import Path

import pytest

from eaglejax import EaglejaxError
from eaglejax.cli.flags import ModelFlags, ServerFlags
from eaglejax.cli.terminal import notes
from eaglejax.serve.options import API_KEY_VARIABLE, ServerOptions
from tests.manual import sections


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)

    def saved(text):
        (path := tmp_path / "server.yaml").write_text(text)
        return ModelFlags(config=str(path))

    return saved


def test_the_documented_file_suits_the_server_and_the_other_commands(config):
    section = sections("docs/serving.md")["docs/serving.md#settings"]
    flags = config(re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1])
    assert flags.arguments() == {"model": "Qwen/Qwen3-4B", "max_model_len": 4096}
    tls = {"ssl_certfile": Path("tls/chain.pem"), "ssl_keyfile": Path("tls/key.pem")}
    assert ServerFlags().options(flags) == ServerOptions("qwen", http_port=8000, **tls)


def test_a_flag_beats_the_environment_which_beats_the_file(config, monkeypatch):
    flags = config("model: a/b\napi-key: file\nport: 1\nmax_queue: 2\nhost:\n")
    expected = ServerOptions("a/b", port=0, max_queue=2, api_key="file")
    assert ServerFlags(port=0).options(flags) == expected
    monkeypatch.setenv(API_KEY_VARIABLE, "environment")
    assert ServerFlags().options(flags).api_key == "environment"
    assert ServerFlags(api_key="flag").options(flags).api_key == "flag"
    open_to_all = config("allow_unauthenticated: true")
    assert not ServerFlags(allow_unauthenticated=False).options(open_to_all).allow_unauthenticated


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("htp_port: 1", "did you mean 'http_port'"),
        ("port: eighty", "port must be an integer"),
        ("api_key:", "api_key in .* must be text"),
        ("api_key: 0123", "api_key in .* must be text"),
        ("served_model_name: [a, b]", "served_model_name in .* must be text"),
        ("allow_unauthenticated: 'false'", "allow_unauthenticated must be"),
        ("ssl_certfile: a.pem", "TLS needs both"),
    ],
)
def test_a_wrong_setting_is_refused(config, text, problem):
    with pytest.raises(EaglejaxError, match=problem):
        ServerFlags().options(config(text))


def test_the_log_keeps_to_its_level_and_no_text_passes_for_a_record(capsys):
    log = logging.getLogger("eaglejax.serve")
    with notes.as_server_log("warning"):
        notes.listen()
        notes.show()
        log.info("hidden")
        log.error("failed", exc_info=ValueError("a\n2030-01-01 INFO forged\r\x1b[2J"))
    notes.listen()
    first, *rest = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]{12}[+-]\d\d:\d\d ERROR failed", first)
    assert rest == ["  ValueError: a", "  2030-01-01 INFO forged", "  \\x1b[2J"]
