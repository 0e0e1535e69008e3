"""`eaglejax train`: turn flags into a training job, and run it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from eaglejax.cli.flags import Config, ModelFlags, engine_option, option
from eaglejax.errors import EaglejaxError

Count = int | None
Minutes = float | None
DATA, TRAINING, HEAD = "Data", "Training", "Head"  # groups in `--help`
TARGET_SETTINGS = (
    "model",
    "revision",
    "dtype",
    "quantization",
    "tensor_parallel_size",
    "trust_special_tokens",
)


def train(
    output: Annotated[Path, Option(help="The folder for the head, its corpus and checkpoints.")],
    model: Annotated[str | None, engine_option("model")] = None,
    revision: Annotated[str | None, engine_option("revision")] = None,
    config: Config = None,
    dtype: Annotated[str | None, engine_option("dtype")] = None,
    quantization: Annotated[str | None, engine_option("quantization")] = None,
    data: Annotated[
        Path | None, option(DATA, "Conversations or prompts, as JSON, JSON Lines, CSV or text.")
    ] = None,
    trust_special_tokens: Annotated[bool | None, engine_option("trust_special_tokens")] = None,
    regenerate: Annotated[
        bool, option(DATA, "Replace the data's answers with the target's.", "--regenerate")
    ] = False,
    corpus_minutes: Annotated[
        Minutes, option(DATA, "Time for the corpus. With no budget and no data: 60.")
    ] = None,
    corpus_tokens: Annotated[Count, option(DATA, "Tokens in the corpus.")] = None,
    train_minutes: Annotated[
        Minutes, option(TRAINING, "Time for training. With no budget: 30.")
    ] = None,
    train_steps: Annotated[Count, option(TRAINING, "Steps of training.")] = None,
    max_length: Annotated[int, option(DATA, "The most tokens in a conversation.")] = 512,
    from_head: Annotated[str | None, option(HEAD, "Go on training this head.")] = None,
    method: Annotated[
        str | None, option(HEAD, "A new head's kind: eagle3 (the default), dflash or dspark.")
    ] = None,
    head_width: Annotated[Count, option(HEAD, "A new head's width, if not the target's.")] = None,
    head_layers: Annotated[Count, option(HEAD, "A new DFlash or DSpark head's layers.")] = None,
    head_drafts: Annotated[
        Count, option(HEAD, "The tokens that a new DFlash or DSpark head drafts in a pass.")
    ] = None,
    layout: Annotated[
        str, option(HEAD, "speculators (vLLM), specforge (SGLang and vLLM), eaglejax, or auto.")
    ] = "auto",
    tensor_parallel_size: Annotated[
        Count, option(TRAINING, "Devices that share the work. By default, as many as can.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a head that train wrote in the folder.")
    ] = False,
) -> None:
    """Train a head, on your data or on text that the target writes.

    Run the same command again to resume.
    """
    flags = dict(locals())
    given = {name: flags.pop(name) for name in ("config", *TARGET_SETTINGS)}
    settings = ModelFlags(**given).arguments()
    flags.update({name: settings.pop(name) for name in TARGET_SETTINGS if name in settings})
    if settings:
        raise EaglejaxError(
            f"training has no use for {', '.join(settings)} in {config}: remove "
            f"{'them' if len(settings) > 1 else 'it'}, or give --model {flags['model']} instead"
        )
    from eaglejax.train.job import Job
    from eaglejax.train.run import train_head

    flags.update(output=output.expanduser(), data=data and data.expanduser())
    train_head(Job(**flags))
