"""The `openai` client, through the smg gateway, to two replicas, one of which is then killed."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import openai
import psutil

from benchmarks.server_process import ServerProcess
from eaglejax import SamplingParams
from tests import oracle
from tests.goldens import golden, ids_of, text_of
from tests.manual import examples, run_example
from tests.serve.http_clients import listening
from tests.serve.servers import PATIENCE, until

CHAT = {
    "model": "tiny",
    "messages": [{"role": "user", "content": "Hi"}],
    "temperature": 0,
    "max_tokens": 8,
}
FINISHED = ("vllm:request_success_total", "length")


@contextmanager
def gateway(addresses, log):
    with ExitStack() as held:  # smg cannot pick its own
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        port, metrics_port = (each.getsockname()[1] for each in sockets)
    flags = f"""
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --policy round_robin --worker-startup-check-interval 1 --worker-urls
    """
    command = [Path(sys.executable).with_name("smg"), "launch", *flags.split()]
    command += [f"grpc://{address}" for address in addresses]
    with log.open("w") as output:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    try:
        until(lambda: process.poll() is not None or port in [a.port for a in listening(process)])
        assert process.poll() is None, log.read_text()
        yield process, f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()


def test_openais_client_is_served_by_two_replicas_and_then_by_one(server, settings, tmp_path):
    greedy = SamplingParams(temperature=0, max_tokens=8)
    expected = text_of(oracle.decode(golden().target, ids_of("u:Hi\na:"), greedy))
    with (
        ServerProcess(settings, "--served-model-name", "tiny") as doomed,
        gateway([server.address, doomed.address], tmp_path / "smg.log") as (smg, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE) as client,
    ):
        chat = client.chat.completions.create

        def both_have_answered():
            with suppress(openai.APIStatusError):  # while the gateway registers them
                chat(**CHAT)
            return all(FINISHED in replica.metrics() for replica in (server, doomed))

        until(both_have_answered)
        assert {address.ip for address in listening(smg)} == {"127.0.0.1"}
        for _ in range(2):
            whole = chat(**CHAT, n=2, logprobs=True, top_logprobs=2)
            assert [choice.message.content for choice in whole.choices] == [expected] * 2
            assert [len(t.top_logprobs) for t in whole.choices[0].logprobs.content] == [2] * 8
        off = chat(**CHAT, seed=-1, extra_body={"top_k": -1})
        assert off.choices[0].message.content == expected
        *chunks, last = chat(**CHAT, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (7, 8)
        (example,) = examples("docs/serving.md#several-replicas")
        names = run_example(example, {"http://127.0.0.1:30000/v1": url, "smol": "tiny"})
        names["client"].close()
        assert names["reply"].usage.completion_tokens == 32

        doomed.process.kill()
        doomed.process.wait()
        assert [chat(**CHAT).choices[0].message.content for _ in range(4)] == [expected] * 4
