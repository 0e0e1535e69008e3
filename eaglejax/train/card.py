"""The README that goes with a trained head."""

from collections.abc import Sequence

import jax
from flax import nnx

from eaglejax.draft.kinds import TrainableHead
from eaglejax.train.checkpoints import Effort
from eaglejax.train.corpus import Entry
from eaglejax.train.evaluate import DECODED_PROMPTS, DECODED_TOKENS, NODES, Figures
from eaglejax.train.job import Job, public_name
from eaglejax.train.output import PLOT
from eaglejax.train.progress import percentages


def card(
    job: Job,
    layout: str,
    head: TrainableHead,
    entries: Sequence[Entry],
    effort: Effort,
    figures: Figures,
) -> str:
    config, tokens = head.config, sum(entry.length for entry in entries)
    weights = sum(weight.size for weight in jax.tree.leaves(nnx.state(head, nnx.Param)))
    return f"""\
# {config.title} head for {public_name(job.model)}

Made by eaglejax with:

    {job.command}

The head has {weights:,} weights, in the {layout} layout, and drafts from \
{config.draft_vocab_size:,} tokens.
It is derived from the target's weights, so the target's licence applies.

![The loss and held-out acceptance, by step]({PLOT})

| Training | |
|---|---|
| Corpus | {len(entries):,} conversations, {tokens:,} tokens |
| Steps | {effort.steps:,}, over {effort.rows:,} tokens of answers |

| On {figures.conversations} held-out conversations | |
|---|---|
| Answer tokens in the draft vocabulary | {figures.coverage:.1%} |
| Chains that match the text through each draft in turn | {percentages(figures.acceptance)} |
| Tokens a round with a tree of {NODES} nodes | {figures.tokens_a_round:.2f} |

Tokens a round come from greedy answers of up to {DECODED_TOKENS} tokens to at most \
{DECODED_PROMPTS} of those prompts.
"""
