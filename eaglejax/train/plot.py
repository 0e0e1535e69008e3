"""A picture of a run."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from eaglejax.train.checkpoints import Effort


def plot(effort: Effort) -> bytes:
    """The loss beside held-out acceptance, as a PNG."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss, acceptance = figure.subplots(1, 2, sharex=True)
    loss.plot(*zip(*effort.losses, strict=True), marker=".", markersize=2, linewidth=1)
    loss.set(title="Training loss", xlabel="Step")

    steps, shares = zip(*effort.acceptance, strict=True)
    for drafts, column in enumerate(zip(*shares, strict=True), start=1):
        acceptance.plot(steps, column, marker="o", label=f"through draft {drafts}")
    acceptance.set(title="Held-out chains that match the text", xlabel="Step", ylim=(0, None))
    acceptance.yaxis.set_major_formatter(PercentFormatter(1))
    acceptance.legend()

    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
