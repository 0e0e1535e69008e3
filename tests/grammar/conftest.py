"""One tiny model with an EOS, and the same shapes throughout, so that the programs compile once."""

from contextlib import nullcontext

import pytest

from eaglejax import LLM
from eaglejax.grammar import client
from tests.goldens import GOLDEN, write_chat_model
from tests.grammar.languages import EOS

TREE = {"num_speculative_tokens": 5, "eagle_topk": 2, "num_draft_tokens": 8}
SIZES = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4}


@pytest.fixture(scope="session")
def formal_settings(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("formal") / "model", eos_token_id=EOS)
    head = TREE | {"model": str(GOLDEN / "eagle3-original/head")}
    models = {"model": str(folder), "speculative_config": head, "dtype": "float32"}
    return models | SIZES | {"num_blocks": 20}


@pytest.fixture(scope="session")
def _llm(formal_settings):
    with LLM(**formal_settings) as llm:
        yield llm


@pytest.fixture
def llm(_llm):
    """Each test that uses it also checks that no page is left behind."""
    yield _llm
    _llm._engine.settle()
    assert not any(_llm._engine.scheduler.kv_manager.used_pages)


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine costs no drafts."""
    monkeypatch.setattr(client, "MAX_WAIT_SECONDS", 60)


@pytest.fixture
def untimed(monkeypatch):
    """For a `Matcher` in this process, which its timers would kill."""
    monkeypatch.setattr("eaglejax.grammar.matcher.time_limit", nullcontext)
