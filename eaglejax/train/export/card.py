"""A trained head's model card and training plot."""

import io
import re
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from eaglejax.draft.loading.load import count_parameters
from eaglejax.draft.registry import TrainableHead
from eaglejax.train.checkpoints import TrainProgress
from eaglejax.train.data.corpus import Entry
from eaglejax.train.evaluate import DECODED_PROMPTS, DECODED_TOKENS, NODES, Evaluation
from eaglejax.train.job import Job, public_name
from eaglejax.train.progress import percentages

CARD, PLOT = "README.md", "training.png"

# `layout_in_card` recognises existing cards by this exact wording.
_TEMPLATE = """\
# {title} head for {model}

Made by eaglejax with:

    {command}

The head has {size}, in the {layout} layout, and drafts from {vocabulary} tokens.
It is derived from the target's weights, so the target's licence applies.

![The loss and held-out acceptance, by step]({plot})

| Training | |
|---|---|
| Corpus | {conversations} conversations, {tokens} tokens |
| Steps | {steps}, over {rows} tokens of answers |

| On {held_out} held-out conversations | |
|---|---|
| Answer tokens in the draft vocabulary | {coverage} |
| Chains that match the text through each draft in turn | {acceptance} |
| Acceptance length with a tree of {nodes} nodes | {acceptance_length} |

The acceptance length comes from greedy answers of up to {decoded_tokens} tokens to at most \
{decoded_prompts} of those prompts.
"""


def card(
    job: Job,
    layout: str,
    head: TrainableHead,
    entries: Sequence[Entry],
    progress: TrainProgress,
    evaluation: Evaluation,
) -> str:
    return _TEMPLATE.format(
        title=head.config.title,
        model=public_name(job.model),
        command=job.command,
        size=f"{count_parameters(head):,} parameters (not counting the embedding)",
        layout=layout,
        vocabulary=f"{head.config.draft_vocab_size:,}",
        plot=PLOT,
        conversations=f"{len(entries):,}",
        tokens=f"{sum(entry.length for entry in entries):,}",
        steps=f"{progress.steps:,}",
        rows=f"{progress.rows:,}",
        held_out=evaluation.conversations,
        coverage=f"{evaluation.coverage:.1%}",
        acceptance=percentages(evaluation.acceptance),
        nodes=NODES,
        acceptance_length=f"{evaluation.acceptance_length:.2f}",
        decoded_tokens=DECODED_TOKENS,
        decoded_prompts=DECODED_PROMPTS,
    )


def layout_in_card(text: str) -> str | None:
    """Return the layout that a card names, or None unless the text is an unedited card."""
    pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>.+)", re.escape(_TEMPLATE))
    found = re.fullmatch(pattern, text)
    return found and found["layout"]


def plot(progress: TrainProgress) -> bytes:
    """Plot the loss beside held-out acceptance, and return a PNG."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss, acceptance = figure.subplots(1, 2, sharex=True)
    loss.plot(*zip(*progress.losses, strict=True), marker=".", markersize=2, linewidth=1)
    loss.set(title="Training loss", xlabel="Step")

    steps, shares = zip(*progress.acceptance, strict=True)
    for drafts, column in enumerate(zip(*shares, strict=True), start=1):
        acceptance.plot(steps, column, marker="o", label=f"through draft {drafts}")
    acceptance.set(title="Held-out chains that match the text", xlabel="Step", ylim=(0, None))
    acceptance.yaxis.set_major_formatter(PercentFormatter(1))
    acceptance.legend()

    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
