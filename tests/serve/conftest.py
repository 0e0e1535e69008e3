"""Every engine here has the same shapes, so the programs compile once, even for subprocesses."""

from dataclasses import replace
from pathlib import Path

import pytest

from eaglejax.cli.flags import ModelFlags
from eaglejax.engine.engine import Engine
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests.goldens import GOLDEN, write_chat_model
from tests.serve.http_clients import KEY, served, write_json_model
from tests.serve.servers import Gate, Running, until


@pytest.fixture(scope="session", autouse=True)
def _no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("EAGLEJAX_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("served") / "model", top_k=1)
    head = {"model": str(GOLDEN / "eagle3-original/head"), "num_speculative_tokens": 3}
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 6, "block_size": 4}
    return {"model": str(folder), "speculative_config": head, "dtype": "float32", **sizes}


@pytest.fixture(scope="session")
def warm_engine(settings):
    engine = Engine(*ModelFlags(**settings).load())
    engine.warm_up()
    return engine


@pytest.fixture
def engine(warm_engine):
    for request in warm_engine.scheduler.requests:  # of a server that was made to fail
        request.cancel()
    warm_engine.settle()
    warm_engine.drop_prefixes()
    return Gate(warm_engine)


@pytest.fixture
def server(engine):
    """Each test that uses it also checks that no call and no page is left behind."""
    with Running(lambda: engine, max_queue=4) as running:
        yield running.ready()
        engine.release()
        until(lambda: not running.open_calls() and not engine.busy)
        assert not any(engine.scheduler.kv_manager.used_pages)


@pytest.fixture(scope="session")
def json_settings(settings, tmp_path_factory):
    """Of the same target, with a tokenizer that has braces and an EOS."""
    return settings | {"model": str(write_json_model(tmp_path_factory.mktemp("json") / "model"))}


@pytest.fixture(scope="session")
def json_engine(json_settings):
    """Makes one that has the tokenizer and the chat template in a folder."""
    pair, options = ModelFlags(**json_settings).load()
    return lambda folder: Gate(Engine(replace(pair, tokenizer=load_tokenizer(folder)), options))


@pytest.fixture(scope="module")
def http_server(json_engine, json_settings):
    """An engine, its server, which has a key and room for six samples, and an `openai` client."""
    engine = json_engine(Path(json_settings["model"]))
    with served(engine, api_key=KEY, max_queue=4) as (server, client):
        yield engine, server, client


@pytest.fixture
def openai_client(http_server):
    """Each test that uses it also checks that no page is left behind."""
    engine, _, client = http_server
    yield client
    engine.release()
    until(lambda: not engine.busy)
    assert not any(engine.scheduler.kv_manager.used_pages)
