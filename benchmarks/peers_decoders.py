"""The decoders that `peers.py` times. Each is a function from a prompt's ids to an `Answer`."""

import json
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from eaglejax.engine.core import Engine
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.measure.runs import timed_run

MAX_TOKENS = 128
GREEDY = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    seconds: float  # prompt processing included
    first_token: float


def eaglejax_answer(engine: Engine, prompt: list[int]) -> Answer:
    run = timed_run(engine, [Prompt(prompt)], GREEDY)
    return Answer(list(run.requests[0].output.token_ids), run.seconds, run.first_token_seconds)


class LlamaCpp:
    """Its process sleeps between answers, and ends with this one."""

    def __init__(self, python: Path, folder: Path, precision: str, threads: int, context: int):
        command = [python, "-m", "benchmarks.peers_llama_cpp", folder, precision, threads, context]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(list(map(str, command)), text=True, **pipes)
        self.build = self.reply()

    def answer(self, prompt: list[int], stop: list[int], drafts: int = 0) -> Answer:
        request = {"prompt": prompt, "max_tokens": MAX_TOKENS, "stop": stop, "drafts": drafts}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return Answer(**self.reply())

    def reply(self):
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"llama.cpp's process ended with status {self.process.wait()}")
        return json.loads(line)


class Transformers:
    def __init__(self, folder: Path, threads: int):
        torch.set_num_threads(threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.build = f"transformers {transformers.__version__}, torch {torch.__version__}"

    def answer(self, prompt: list[int], stop: list[int], drafts: int = 0) -> Answer:
        clock, ids = Clock(), torch.tensor([prompt])
        (tokens,) = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=MAX_TOKENS,
            eos_token_id=stop,
            prompt_lookup_num_tokens=drafts or None,
            streamer=clock,
        )
        started, first_token, *_, ended = clock.times
        new = tokens[len(prompt) :][:MAX_TOKENS].tolist()
        return Answer(new, ended - started, first_token - started)


class Clock:
    """A streamer, which `generate` gives the prompt and then each step's tokens."""

    def __init__(self):
        self.times = []

    def put(self, tokens=None):
        self.times.append(time.perf_counter())

    end = put
