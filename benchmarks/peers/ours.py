"""eaglejax's side of the benchmark. Each class runs in a process of its own."""

import sys
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from benchmarks.peers.gguf import Head
from benchmarks.peers.timing import MAX_TOKENS, Answer
from benchmarks.serving import load_prompts
from eaglejax.checkpoint.source import find_source
from eaglejax.cli.flags import ModelFlags
from eaglejax.cpu.native import thread_count
from eaglejax.draft.loading.locate import named_target
from eaglejax.engine.engine import Engine
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.errors import EaglejaxError
from eaglejax.measure.runs import timed_run
from eaglejax.utils.system import peak_bytes

GREEDY = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
LENGTH_STEP = 128  # sequences are padded to a multiple, to compile few shapes


@dataclass(frozen=True)
class Workload:
    """The prompts, model and settings that every decoder is given."""

    prompts: list[tuple[str, list[int]]]  # each with the name of its set
    folder: Path
    layers: int
    head: Head | None
    stop: list[int]
    threads: int

    @property
    def context(self) -> int:
        return max(len(prompt) for _, prompt in self.prompts) + MAX_TOKENS


class WorkloadLoader:
    """Loads the model once, to tokenise the prompts and to read its settings."""

    def __init__(self, flags: ModelFlags):
        arguments = flags.arguments()
        if arguments.get("quantization"):
            raise EaglejaxError("leave out quantization: `--only int8` chooses the quantised rows")
        self.source = find_source(arguments["model"], arguments.get("revision"))
        if self.source.adapter or named_target(self.source.folder):
            raise EaglejaxError("the peers need a whole model as --model, not an adapter or a head")
        self.loaded, _ = flags.load()

    def workload(self, files: list[Path], every: int) -> Workload:
        loaded, reading, head = self.loaded, self.loaded.reading, None
        sets = {path.stem: load_prompts(loaded, [path], every) for path in files}
        sets = sets or {"built-in": load_prompts(loaded, [], every)}
        prompts = [(name, list(prompt.token_ids)) for name, each in sets.items() for prompt in each]
        if reading:
            norm_output = getattr(loaded.head.config, "norm_output", False)
            head = Head(Path(reading.folder), reading.kind, reading.aux_layers, norm_output)
        config = loaded.target.config
        layers, stop = len(config.layers), list(config.eos_token_ids)
        return Workload(prompts, self.source.folder, layers, head, stop, thread_count())


class Decoder:
    """Holds one engine and nothing else, so that the process's peak memory is what a user sees."""

    def __init__(self, flags: ModelFlags):
        sys.modules["torch"] = None  # transformers would import it, though only the peers need it
        loaded, args = flags.load(enable_prefix_caching=False)
        self.target, self.engine = loaded.target, Engine(loaded, args)
        self.engine.warm_up()

    def answer(self, prompt: list[int]) -> Answer:
        run = timed_run(self.engine, [Prompt(prompt)], GREEDY)
        return Answer(list(run.requests[0].output.token_ids), run.seconds, run.first_token_seconds)

    def logits(self, tokens: list[int], count: int) -> np.ndarray:
        padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % LENGTH_STEP))
        (logits,) = np.asarray(_logits(self.target, padded[None]), np.float32)
        return logits[len(tokens) - count : len(tokens)]

    def peak_bytes(self) -> int:
        return peak_bytes()


@jax.jit
def _logits(target, token_ids):
    return target(token_ids)
