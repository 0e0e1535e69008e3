"""llama-server, which alone of llama.cpp's interfaces drafts with an EAGLE-3 head."""

import json
import re
import subprocess
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.peers.gguf import BINARIES, Unsupported
from benchmarks.peers.timing import MAX_TOKENS, Answer

HOST = "127.0.0.1"
WAIT_SECONDS = 600


class LlamaServer:
    """A llama-server subprocess. It picks its own port, and sleeps between answers."""

    def __init__(self, model: Path, threads: int, context: int, *flags: object):
        if not (BINARIES / "llama-server").exists():
            raise Unsupported("its server is not built: run `make -B .venv-peers/.installed`")
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [BINARIES / "llama-server", "--host", HOST, "--port", 0, "--offline", "--no-ui"]
        command += ["-m", model, "-t", threads, "-c", context, "-np", 1, "--cache-ram", 0, *flags]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    def __enter__(self):
        try:
            self._port = self._wait_for_port()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()

    def answer(self, prompt: list[int]) -> Answer:
        """Decode greedily, timed by the server's own clock, which leaves HTTP out."""
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": False}
        request = {"prompt": prompt, "n_predict": MAX_TOKENS, "return_tokens": True, **greedy}
        connection = HTTPConnection(HOST, self._port, timeout=WAIT_SECONDS)
        connection.request("POST", "/completion", json.dumps(request))
        reply = json.load(connection.getresponse())
        connection.close()
        if "error" in reply:
            raise SystemExit(f"llama-server refused a prompt: {reply['error']}")
        timings = reply["timings"]
        first_token = timings["prompt_ms"] / 1e3
        return Answer(reply["tokens"], first_token + timings["predicted_ms"] / 1e3, first_token)

    def _wait_for_port(self) -> int:
        deadline = time.monotonic() + WAIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            if found := re.search(r"listening on \S+:(\d+)\n", self._text()):
                return int(found[1])
            time.sleep(0.1)
        last_line = self._text().strip().rpartition("\n")[2]
        raise Unsupported(f"its server does not start ({last_line})")

    def _text(self) -> str:
        return self._log.read_text(errors="replace")
