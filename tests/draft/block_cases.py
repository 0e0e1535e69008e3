"""Variants with no golden case. They share cases, because each case costs a compilation."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from eaglejax import load_head, load_target
from tests.draft.block_folders import (
    DFLASH2_KEYS,
    FULL,
    MASK,
    SELECTOR,
    SLIDING,
    TABLES,
    block_tensors,
    convolutions,
    deepspec,
    markov,
    parallel_eagle_tensors,
    speculators_block,
    z_lab,
)
from tests.draft.block_oracle import FINAL, Block, block_rater, draft_ids, parallel_eagle_rater
from tests.draft.head_folders import AUX_KEY, biases, original
from tests.draft.head_oracle import Variant
from tests.models.folders import VOCAB, WIDTH, layer_shapes, llama, write_folder

TARGET_CONFIG, TARGET_TENSORS = llama(layers=3)
DEPTH = 4  # the most that any of them drafts


@dataclass(frozen=True)
class Case:
    config: dict
    tensors: dict
    variant: Block | Variant

    @property
    def ids(self):
        return np.asarray(draft_ids(self.tensors, VOCAB))

    def rater(self, text):
        oracle = (
            block_rater
            if isinstance(self.variant, Block)
            else partial(parallel_eagle_rater, depth=DEPTH)
        )
        return oracle(TARGET_TENSORS, self.tensors, self.variant, list(text))

    def write(self, folder):
        target = write_folder(folder / "target", TARGET_CONFIG, TARGET_TENSORS)
        return target, write_folder(folder / "head", self.config, self.tensors)

    def load(self, folder, mesh=None):
        target_folder, head_folder = self.write(folder)
        target = load_target(target_folder, "float32", mesh)
        return target, load_head(head_folder, target)


CASES = {
    "DFlash with scales, a cap, biases, the final state and a window narrower than its block": Case(
        z_lab(
            {"target_layer_ids": [2, 0], "input_embedding_scale": 3.0, "output_multiplier": 1.5},
            final_logit_softcapping=4.0,
            is_causal=False,
            layer_types=[FULL, SLIDING],
            sliding_window=3,
        ),
        block_tensors(
            extra=biases(layer_shapes("layers.0") | layer_shapes("layers.1"), "self_attn")
        ),
        Block((FINAL, 1), windows=(None, 3), embedding_scale=3, logit_scale=1.5, logit_cap=4),
    ),
    "JetSpec": Case(z_lab({"causal_head": True}), block_tensors(), Block(causal=(True, True))),
    "DSpark of speculators, with a small vocabulary and a causal window": Case(
        speculators_block(
            "dspark",
            {"layer_types": [SLIDING, FULL], "sliding_window": 6},
            block_size=4,
            draft_vocab_size=24,
        ),
        block_tensors(reduced=True, extra=markov(24)),
        Block((1, 3), 4, True, causal=(True, False), windows=(6, None), fixed_window=True),
    ),
    "DSpark in place": Case(
        speculators_block("dspark", sample_from_anchor=False),
        block_tensors(extra=markov()),
        Block((1, 3)),
    ),
    "DFlash of DeepSpec": Case(
        deepspec(markov_rank=0), block_tensors(extra=TABLES), Block(size=4, shifted=True)
    ),
    "DFlash 2 of speculators": Case(
        speculators_block(
            "dflash2", {"layer_types": [SLIDING] * 2, "sliding_window": 4}, **DFLASH2_KEYS
        ),
        block_tensors(extra=SELECTOR | convolutions(2)),
        Block((1, 3), windows=(4, 4), fixed_window=True, top_k=5),
    ),
    "P-EAGLE of Amazon, with norms on its aux states and a window": Case(
        original(**{AUX_KEY: [0, 2, 3]}, pard_token=MASK, layer_types=[SLIDING], sliding_window=3),
        parallel_eagle_tensors(extra={f"fc_norm.{i}.weight": (WIDTH,) for i in range(3)}),
        Variant((0, 2, 3), windows=(3,)),
    ),
}


def named(start):
    return next(case for name, case in CASES.items() if name.startswith(start))
