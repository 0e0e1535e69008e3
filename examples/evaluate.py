"""A whole evaluation as one jitted program: a `lax.scan` over batches, which decodes and scores.

    python examples/evaluate.py

The weights are arguments, so a training loop can call `evaluate` on each checkpoint with no
further compile.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from transformers import AutoTokenizer

import eaglejax

BATCH = 2
CASES = [  # a prompt, and the continuation that counts as right
    ("Monday, Tuesday, Wednesday,", " Thursday, Friday, Saturday"),
    ("January, February, March,", " April, May, June, July"),
    ("2, 4, 6, 8,", " 10, 12, 14"),
    ("1, 4, 9, 16,", " 25, 36, 49"),
    ("The capital of France is", " Paris"),
    ("The capital of Australia is", " Canberra"),
    ("def add(a, b):\n    return", " a + b"),
]


def batched(rows):
    """Right-padded ids [batches, BATCH, width] and lengths. Empty rows fill the last batch."""
    rows = rows + [[]] * (-len(rows) % BATCH)
    width = max(map(len, rows))
    ids = np.int32([row + [0] * (width - len(row)) for row in rows])
    return ids.reshape(-1, BATCH, width), np.int32([len(row) for row in rows]).reshape(-1, BATCH)


@jax.jit(compiler_options=eaglejax.compiler_options())
def evaluate(target, head, prompts, answers):
    def run_batch(_, batch):
        (prompt_ids, prompt_lengths), (answer_ids, answer_lengths) = batch
        width = answer_ids.shape[1]
        out = eaglejax.generate(
            target, head, prompt_ids, prompt_lengths, max_new_tokens=width, temperature=0
        )
        agrees = (out.tokens == answer_ids).all(
            -1, where=jnp.arange(width) < answer_lengths[:, None]
        )

        # Each answer goes right after its own prompt. Scores in the padding are 0.
        places = jnp.arange(BATCH)[:, None], prompt_lengths[:, None] + jnp.arange(width)
        text = jnp.pad(prompt_ids, ((0, 0), (0, width))).at[places].set(answer_ids)
        logprobs = eaglejax.score(target, text, prompt_lengths + answer_lengths)[places]
        return None, (agrees & (answer_lengths > 0), logprobs, out)

    _, (right, logprobs, out) = jax.lax.scan(run_batch, None, (prompts, answers))
    answer_lengths = answers[1]
    after_prefill = jnp.maximum(out.lengths - 1, 0).sum()
    return {
        "exact match": right.sum() / (answer_lengths > 0).sum(),
        "rows that failed": out.failed.sum(),
        "perplexity": jnp.exp(-logprobs.sum() / answer_lengths.sum()),
        "acceptance length": after_prefill / jnp.maximum(out.rounds.sum(), 1),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--head", help="by default, the one bundled for the model")
    parser.add_argument("--cases", type=Path, help="a JSON list of [prompt, continuation]")
    options = parser.parse_args(arguments)

    cases = json.loads(options.cases.read_bytes()) if options.cases else CASES
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = batched([tokenizer.encode(prompt) for prompt, _ in cases])
    answers = batched([tokenizer.encode(answer, add_special_tokens=False) for _, answer in cases])
    target = eaglejax.load_target(options.model)
    head = eaglejax.load_head(options.head, target)
    for name, value in evaluate(target, head, prompts, answers).items():
        print(f"{name}: {value:.3f}")


if __name__ == "__main__":
    main()
