"""llama.cpp through its C interface, for a process of its own.

The server cannot give logits, and the `Llama` class makes them for the whole prompt with lookup.
"""

import logging
import os
import platform
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers.gguf import BINARIES, EXTRAS
from benchmarks.peers.lookup import decode, look_up
from benchmarks.peers.timing import Answer

sys.path.append(str(EXTRAS))
os.environ["LLAMA_CPP_LIB_PATH"] = str(BINARIES)  # the same build as the server's
import llama_cpp

VECTOR_FEATURES = {"avx2": "AVX2", "avx512f": "AVX512", "asimd": "NEON"}  # Linux's name, and theirs


class LlamaCpp:
    def __init__(self, path: Path, threads: int, context: int, stop: list[int]) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        model_settings = llama_cpp.llama_model_default_params()
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), model_settings)):
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.batch = llama_cpp.llama_batch_init(context, 0, 1)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.stop = stop

    def build(self) -> str:
        """Describe the build, and refuse one that lacks this CPU's vector instructions."""
        used = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
        is_linux = platform.system() == "Linux"
        cpu = Path("/proc/cpuinfo").read_text().split() if is_linux else ["asimd"]
        for has, name in VECTOR_FEATURES.items():
            if has in cpu and name not in used:
                raise SystemExit(f"llama.cpp was built without {name}: build it on this CPU")
        return f"llama.cpp from llama-cpp-python {llama_cpp.__version__} ({', '.join(used)})"

    def answer(self, prompt: list[int], lookup: tuple[int, int] | None = None) -> Answer:
        """Decode greedily. `lookup` is the most draft tokens per step, and the shortest match."""
        draft = partial(look_up, drafts=lookup[0], shortest=lookup[1]) if lookup else _nothing
        return decode(self._choices, prompt, self.stop, draft)

    def logits(self, tokens: list[int], count: int) -> np.ndarray:
        return np.stack(self._forward(tokens, 0, count))

    def _choices(self, tokens: list[int], start: int, count: int) -> list[int]:
        return [int(row.argmax()) for row in self._forward(tokens, start, count)]

    def _forward(self, tokens: list[int], start: int, count: int) -> list[np.ndarray]:
        """Run tokens from position `start`, replacing KV. Return views of the last logits."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, start, -1)
        batch, scored = self.batch, range(len(tokens) - count, len(tokens))
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, start + row, row in scored
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (llama_cpp.llama_get_logits_ith(self.context, row) for row in scored)
        return [np.ctypeslib.as_array(row, (self.vocab_size,)) for row in rows]


def _nothing(tokens: list[int]) -> list[int]:
    return []
