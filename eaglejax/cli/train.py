"""`eaglejax train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from eaglejax.cli.flags import (
    Config,
    Dtype,
    Model,
    ModelFlags,
    Quantization,
    Revision,
    TrustSpecialTokens,
)
from eaglejax.errors import EaglejaxError

Count = int | None
Minutes = float | None
OF_THE_TARGET = (
    "model",
    "revision",
    "dtype",
    "quantization",
    "tensor_parallel_size",
    "trust_special_tokens",
)


def train(
    output: Annotated[Path, Option(help="The folder for the head, its corpus and checkpoints.")],
    model: Model = None,
    revision: Revision = None,
    config: Config = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    data: Annotated[
        Path | None, Option(help="Conversations or prompts, as JSON, JSON Lines, CSV or text.")
    ] = None,
    trust_special_tokens: TrustSpecialTokens = None,
    regenerate: Annotated[
        bool, Option("--regenerate", help="Replace the data's answers with the target's.")
    ] = False,
    corpus_minutes: Annotated[
        Minutes, Option(help="Time for the corpus. With no budget and no data: 60.")
    ] = None,
    corpus_tokens: Annotated[Count, Option(help="Tokens in the corpus.")] = None,
    train_minutes: Annotated[Minutes, Option(help="Time for training. With no budget: 30.")] = None,
    train_steps: Annotated[Count, Option(help="Steps of training.")] = None,
    max_length: Annotated[int, Option(help="The most tokens in a conversation.")] = 512,
    from_head: Annotated[str | None, Option(help="Go on training this head.")] = None,
    method: Annotated[
        str | None, Option(help="A new head's kind: eagle3 (the default), dflash or dspark.")
    ] = None,
    head_width: Annotated[Count, Option(help="A new head's width, if not the target's.")] = None,
    head_layers: Annotated[Count, Option(help="A new DFlash or DSpark head's layers.")] = None,
    head_drafts: Annotated[
        Count, Option(help="The tokens that a new DFlash or DSpark head drafts in a pass.")
    ] = None,
    layout: Annotated[
        str, Option(help="speculators (vLLM), specforge (SGLang and vLLM), eaglejax, or auto.")
    ] = "auto",
    tensor_parallel_size: Annotated[
        Count, Option(help="Devices that share the work. By default, as many as can.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a head that train wrote in the folder.")
    ] = False,
) -> None:
    """Train a head, on your data or on text that the target writes. Run it again to resume."""
    flags = dict(locals())
    stated = {name: flags.pop(name) for name in ("config", *OF_THE_TARGET)}
    settings = ModelFlags(**stated).arguments()
    flags.update({name: settings.pop(name) for name in OF_THE_TARGET if name in settings})
    if settings:
        raise EaglejaxError(
            f"training has no use for {', '.join(settings)} in {config}: remove "
            f"{'them' if len(settings) > 1 else 'it'}, or give --model {flags['model']} instead"
        )
    from eaglejax.train.job import Job
    from eaglejax.train.run import train_head

    flags.update(output=output.expanduser(), data=data and data.expanduser())
    train_head(Job(**flags))
