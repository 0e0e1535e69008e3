"""Every engine here has the same shapes, so the programs compile once, even for subprocesses."""

import pytest

from eaglejax.cli.flags import ModelFlags
from eaglejax.engine.core import Engine
from tests.goldens import GOLDEN, write_chat_model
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
    return {"model": str(folder), "speculative_config": head, **sizes}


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
        assert not any(engine.scheduler.ledger.held)
