"""Health, metrics, draining, failure, TLS and the token."""

import threading

import jax
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated import common_pb2 as common

from eaglejax import EaglejaxError, SamplingParams
from eaglejax.serve.client import Client
from eaglejax.serve.server import Ending
from tests.goldens import golden
from tests.serve.servers import PATIENCE, Running, answer, status, until

CASE = golden().prompts[1]
PROMPT, TOKENS = CASE["prompt_token_ids"], CASE["token_ids"]
CLEAN = Ending(failed=False, stuck=False)


def health(server):
    response = HealthStub(server.channel).Check(HealthCheckRequest(), wait_for_ready=True)
    return HealthCheckResponse.ServingStatus.Name(response.status)


def test_nothing_is_served_until_warm_up_ends(engine):
    warm = threading.Event()
    engine.warm_up = warm.wait
    with Running(lambda: engine) as server:
        assert (health(server), server.healthy()) == ("NOT_SERVING", False)
        with status("UNAVAILABLE", "warming up"):
            list(server.generate(PROMPT))
        warm.set()
        assert health(server.ready()) == "SERVING"


def test_metrics_count_what_was_served(server, engine):
    rounds = CASE["accepted"][:6]
    length = 1 + len(rounds) + sum(rounds)
    for _ in range(2):
        answer(server.generate(PROMPT, max_tokens=length))
    engine.hold()
    waiting = server.generate(PROMPT)
    until(lambda: server.load().num_waiting_reqs)
    expected = {
        "vllm:prompt_tokens_total": 32,
        "vllm:prefix_cache_hits_total": 15,
        "vllm:generation_tokens_total": 2 * length,
        "vllm:spec_decode_num_drafts_total": 2 * 6,
        "vllm:spec_decode_num_draft_tokens_total": 2 * 6 * 3,
        "vllm:spec_decode_num_accepted_tokens_total": 2 * sum(rounds),
        ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "2"): 2 * rounds.count(3),
        ("vllm:request_success_total", "length"): 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 2 * 6,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:num_requests_waiting": 1,
        "vllm:kv_cache_usage_perc": 0,
        "eaglejax:compiles_after_warm_up_total": 0,
    }
    metrics = server.metrics()
    assert {name: metrics[name] for name in expected} == expected
    waiting.cancel()
    jax.jit(lambda x: x + 1)(0)
    assert server.metrics()["eaglejax:compiles_after_warm_up_total"] == 1


def test_draining_finishes_open_calls_and_takes_no_new_one(server_to_stop, engine):
    server, call = server_to_stop()
    server.stop()
    until(lambda: health(server) == "NOT_SERVING")
    with status("UNAVAILABLE", "shutting down"):
        list(server.generate(PROMPT))
    engine.release()
    assert answer(call).output_ids == TOKENS[:16]
    assert server.ending.result(PATIENCE) == CLEAN


def test_draining_has_a_limit(server_to_stop):
    server, call = server_to_stop(drain_seconds=0)
    server.stop()
    with status("UNAVAILABLE", "shut down"):
        list(call)
    assert server.ending.result(PATIENCE) == CLEAN


def test_a_step_that_hangs_is_a_failure(server_to_stop, engine):
    (server, call), over = server_to_stop(step_seconds=0.5), threading.Event()
    engine.step = over.wait
    with status("INTERNAL", "the engine failed"):
        list(call)
    assert server.ending.result(PATIENCE) == Ending(failed=True, stuck=True)
    over.set()


def test_a_flush_that_hangs_is_a_failure(engine):
    over = threading.Event()
    engine.reset_prefix_cache = lambda _: over.wait(PATIENCE)
    with Running(lambda: engine, step_seconds=0.2) as server:
        flush = server.ready().stub.FlushCache.future(common.FlushCacheRequest())
        until(lambda: not server.serving)
        flush.cancel()
        over.set()
        assert server.ending.result(PATIENCE).failed


@pytest.fixture
def server_to_stop(engine):
    """Starts a server, and gives it with one call that the held engine has not begun."""
    servers = []

    def start(**options):
        servers.append(server := Running(lambda: engine, **options).ready())
        engine.hold()
        call = server.generate(PROMPT)
        until(lambda: server.load().num_total_reqs)
        return server, call

    yield start
    servers[0].__exit__()


def test_a_port_in_use_is_an_error(server, engine):
    port = int(server.address.split(":")[1])
    for flag in ("port", "metrics_port", "http_port"):
        with pytest.raises(EaglejaxError, match=f"{port}: Address already in use"):
            Running(lambda: engine, **{flag: port})


def test_the_token_guards_all_but_health(engine):
    with Running(lambda: engine, api_key="secret") as server:
        assert health(server.ready()) == "SERVING"
        with status("UNAUTHENTICATED"):
            list(server.generate(PROMPT))
        with status("UNAUTHENTICATED"):
            server.stub.Abort(vllm.AbortRequest())
        with Client(server.address, "secre") as client, status("UNAUTHENTICATED"):
            client.describe()
        with Client(server.address, "secret") as client:
            assert client.describe().model == "tiny"


def test_tls(engine, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(certificate := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    with pytest.raises(EaglejaxError, match="PEM certificate and its unencrypted key"):
        Running(lambda: engine, ssl_certfile=trusted, ssl_keyfile=key)
    with pytest.raises(EaglejaxError, match="holds no PEM certificate"):
        Client("grpcs://127.0.0.1:0", ssl_ca_certs=key)
    trusted.write_text(trusted.read_text(), "utf-16", newline="\r\n")  # as PowerShell saves it
    with Running(lambda: engine, ssl_certfile=certificate, ssl_keyfile=key) as server:
        server.ready()
        with Client(f"grpcs://{server.address}", ssl_ca_certs=trusted) as client:
            params = SamplingParams(temperature=0, max_tokens=1)
            (response,) = client.stream({"prompt_token_ids": PROMPT}, params)
        assert response.token_ids == TOKENS[:1]
        with status("UNAVAILABLE"):
            list(server.generate(PROMPT))
