"""Running a server in a subprocess, on loopback ports that it picks."""

import json
import re
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

START_SECONDS = 1800


class ServerProcess:
    """A server subprocess. `settings` are `LLM`'s arguments; `launcher` follows `python`."""

    def __init__(self, settings, *flags, launcher=("-m", "eaglejax.serve"), **popen):
        self._folder = tempfile.TemporaryDirectory()
        config, self._log = Path(self._folder.name, "config.json"), Path(self._folder.name, "log")
        config.write_text(json.dumps(settings))
        flags = ("--config", config, "--port", 0, "--metrics-port", 0, *flags)
        with self._log.open("w") as log:
            command = [sys.executable, *launcher, *map(str, flags)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **popen)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        """The gRPC address. Reading it waits until the server is ready."""
        return self.wait_for(r"ready on (\S+);")[1]

    @property
    def http_url(self):
        """The URL of OpenAI's API, which needs `--http-port`. Reading it waits likewise."""
        return self.wait_for(r"(?s)OpenAI's API at (\S+) .*ready on")[1]

    def metrics(self):
        return read_metrics(self.wait_for(r"metrics at (\S+)\n")[1])

    def wait_for(self, pattern):
        deadline = time.monotonic() + START_SECONDS
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.log):
                return found
            if over:
                raise RuntimeError(f"the server never logged {pattern!r}:\n{self.log}")
            time.sleep(0.1)


def read_metrics(url):
    """Fetch the metrics, keyed by name, or by name and label if one has more than the model's."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", "/metrics")
    page = connection.getresponse().read().decode()
    connection.close()
    values = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            labels = [value for name, value in sample.labels.items() if name != "model_name"]
            values[(sample.name, *labels) if labels else sample.name] = sample.value
    return values
