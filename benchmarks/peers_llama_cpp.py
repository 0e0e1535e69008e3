"""llama.cpp as a peer, run by `peers.py` in an environment of its own.

    python -m benchmarks.peers_llama_cpp FOLDER PRECISION THREADS CONTEXT

It prints a line about its build, and then answers each line of JSON with another. It calls the C
interface, because with lookup the `Llama` class makes logits for every token of the prompt.
"""

import json
import logging
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.peers_gguf import write_gguf

VECTOR_FEATURES = {"avx2": "AVX2", "avx512f": "AVX512", "asimd": "NEON"}  # Linux's name, and theirs


class Decoder:
    def __init__(self, path: Path, threads: int, context: int) -> None:
        llama_cpp.llama_backend_init()
        model_settings = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(bytes(path), model_settings)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.batch = llama_cpp.llama_batch_init(context, 0, 1)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def answer(self, prompt: list[int], max_tokens: int, stop: list[int], drafts: int) -> dict:
        """Greedy, with up to `drafts` tokens a step from prompt lookup."""
        started, lookup = time.perf_counter(), LlamaPromptLookupDecoding(num_pred_tokens=drafts)
        tokens = [*prompt, *self.choices(prompt, start=0, count=1)]
        first_token, end = time.perf_counter() - started, len(prompt) + max_tokens
        while len(tokens) < end and tokens[-1] not in stop:
            guesses = lookup(np.array(tokens, np.intc)).tolist() if drafts else []
            guesses = guesses[: end - len(tokens) - 1]
            chosen = self.choices([tokens[-1], *guesses], len(tokens) - 1, 1 + len(guesses))
            for token, guess in zip(chosen, [*guesses, None], strict=True):
                tokens.append(token)
                if token != guess or token in stop:
                    break
        seconds = time.perf_counter() - started
        return {"tokens": tokens[len(prompt) :], "seconds": seconds, "first_token": first_token}

    def choices(self, tokens: list[int], start: int, count: int) -> list[int]:
        """The best token after each of the last `count`. KV from `start` on is replaced."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, start, -1)
        batch, scored = self.batch, range(len(tokens) - count, len(tokens))
        batch.n_tokens = len(tokens)
        for row, token in enumerate(tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, start + row, row in scored
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, 0
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        rows = (llama_cpp.llama_get_logits_ith(self.context, row) for row in scored)
        return [int(np.ctypeslib.as_array(row, (self.vocab_size,)).argmax()) for row in rows]


def check_build() -> str:
    """A build without this CPU's vector instructions would be no rival."""
    used = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    cpu = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" else ["asimd"]
    if missing := [
        name for has, name in VECTOR_FEATURES.items() if has in cpu and name not in used
    ]:
        raise SystemExit(f"llama.cpp was built without {', '.join(missing)}: build it on this CPU")
    return f"llama-cpp-python {llama_cpp.__version__} ({', '.join(used)})"


def main(folder: str, precision: str, threads: str, context: str) -> None:
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    build = check_build()
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(Path(folder), precision, path := Path(scratch, "model.gguf"))
        decoder = Decoder(path, int(threads), int(context))
        print(json.dumps(build), flush=True)
        for line in sys.stdin:
            print(json.dumps(decoder.answer(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
