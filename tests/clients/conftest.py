"""These tests need lm-evaluation-harness and LangChain: `make test-clients`."""

import os
from pathlib import Path

import pytest

from benchmarks.server_process import ServerProcess
from eaglejax.presets import DEFAULT_MODEL

KEY = "secret-key"

# Set before the clients are imported. They read the key here, and must report to nobody.
os.environ |= {
    "OPENAI_API_KEY": KEY,
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(scope="session")
def url():
    """Of SmolLM2 in float32, speculating with the bundled head, and with a template for tools."""
    settings = {
        "model": DEFAULT_MODEL,
        "dtype": "float32",
        "chat_template": str(Path(__file__).with_name("tools.jinja")),
        "max_model_len": 1024,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 32,
    }
    flags = "--http-port", 0, "--served-model-name", "smol", "--api-key", KEY, "--max-queue", 4
    with ServerProcess(settings, *flags) as server:
        yield server.http_url
