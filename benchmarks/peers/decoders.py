"""Starting the decoders to be timed, each in a process of its own."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from benchmarks.peers.gguf import Unsupported, convert, convert_head
from benchmarks.peers.llama_server import LlamaServer
from benchmarks.peers.ours import Workload
from benchmarks.peers.report import REFERENCE, SPECULATIVE
from benchmarks.peers.timing import Variant
from benchmarks.peers.worker import Worker
from eaglejax.cli.flags import ModelFlags

# Lookup settings: draft tokens per step, and the shortest match. The more a second token in a step
# costs, the surer a draft must be: on one Zen 5 core, it adds 10% to a 135M model's step at BF16,
# 70% at F16, and 300% at Q8_0. Q8_0 is the one to beat, and a larger model's costs differ, so it
# tries all three.
EAGER, MODERATE, CAUTIOUS = (2, 2), (3, 4), (7, 6)
LOOKUPS = {"BF16": [EAGER], "F16": [MODERATE], "Q8_0": [EAGER, MODERATE, CAUTIOUS]}
HEAD_DEPTHS = (1, 3)  # 3 is llama.cpp's default; with a weak head, 1 is faster


class DecoderPool(ExitStack):
    """Holds the running decoders. Leaving the block ends every process."""

    def __init__(self, workload: Workload):
        super().__init__()
        self.workload, self.decoders = workload, {}
        self.workers: dict[Variant, Worker] = {}

    def add_ours(self, group: str, flags: ModelFlags) -> None:
        modes = {SPECULATIVE: flags, "plain": replace(flags, speculative_config="null")}
        for mode, own in modes.items():
            self._add(Variant(group, mode), "ours.Decoder", own)

    def add_llama_cpp(self, group: str, lookup: tuple[int, int] | None) -> None:
        workload, precision = self.workload, group.split()[-1]
        model = convert(workload.folder, precision)
        settings = model, workload.threads, workload.context, workload.stop
        worker = self._add(Variant(group), "llama_cpp.LlamaCpp", *settings)
        for each in [lookup] if lookup else LOOKUPS[precision]:
            variant = Variant(group, f"lookup of {each[0]}")
            self.decoders[variant] = partial(worker.answer, lookup=each)
        if self._head:
            self._add_eagle(group, model)

    def add_transformers(self) -> None:
        self.decoders[REFERENCE] = self.reference.answer

    @cached_property
    def reference(self) -> Worker:
        settings = self.workload.folder, self.workload.threads, self.workload.stop
        self.workers[REFERENCE] = self._start("hugging_face.Transformers", *settings)
        return self.workers[REFERENCE]

    @cached_property
    def _head(self) -> Path | None:
        if self.workload.head is None:
            return None
        try:
            return convert_head(self.workload.head, self.workload.folder, self.workload.layers)
        except Unsupported as reason:
            print(f"No EAGLE-3 row for llama.cpp: {reason}")
            return None

    def _add_eagle(self, group: str, model: Path) -> None:
        for depth in HEAD_DEPTHS:
            flags = "-md", self._head, "--spec-type", "draft-eagle3", "--spec-draft-n-max", depth
            room = self.workload.context + depth + 1
            try:
                server = self.enter_context(LlamaServer(model, self.workload.threads, room, *flags))
            except Unsupported as reason:
                print(f"No EAGLE-3 row for {group}: {reason}")
                return
            self.decoders[Variant(group, f"EAGLE-3 at depth {depth}")] = server.answer

    def _add(self, variant: Variant, kind: str, *arguments) -> Worker:
        self.workers[variant] = worker = self._start(kind, *arguments)
        self.decoders[variant] = worker.answer
        return worker

    def _start(self, kind: str, *arguments) -> Worker:
        return self.enter_context(Worker(f"benchmarks.peers.{kind}", *arguments))
