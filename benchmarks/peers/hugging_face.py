"""transformers in float32: a peer, and the reference for every other's answers and logits."""

import time
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.peers.timing import MAX_TOKENS, Answer


class Transformers:
    def __init__(self, folder: Path, threads: int, stop: list[int]):
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.stop = stop

    def build(self) -> str:
        return f"transformers {transformers.__version__}, torch {torch.__version__}"

    def answer(self, prompt: list[int]) -> Answer:
        clock, ids = Clock(), torch.tensor([prompt])
        (tokens,) = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
            eos_token_id=self.stop,
            streamer=clock,
        )
        started, first_token, *_, ended = clock.times
        return Answer(tokens[len(prompt) :].tolist(), ended - started, first_token - started)

    @torch.inference_mode()
    def logits(self, tokens: list[int], count: int) -> np.ndarray:
        return self.model(torch.tensor([tokens]), logits_to_keep=count).logits[0].numpy()


class Clock:
    """A streamer that records when `generate` gives it the prompt, and then each step's tokens."""

    def __init__(self):
        self.times = []

    def put(self, tokens=None):
        self.times.append(time.perf_counter())

    end = put
