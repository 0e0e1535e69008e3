"""How a head's folder was understood.

A head that is read wrongly still gives the right text, only slowly, so users need to see this.
"""

from dataclasses import dataclass
from pathlib import Path

from flax import nnx

from eaglejax.draft.aux_layers import Layers, other_readings
from eaglejax.draft.kinds import AnyHead
from eaglejax.models.config import FINAL_STATE
from eaglejax.models.target import Target
from eaglejax.models.weights import named_variables


@dataclass(frozen=True)
class HeadReading:
    folder: str
    kind: str  # such as "EAGLE-3", "DSpark" or "MTP"
    dialect: str
    aux_layers: Layers  # empty if it reads the target's final state
    ambiguous: bool  # the file may number its aux layers the other way
    other_readings: tuple[Layers, ...]  # values of `aux_layers` worth trying
    borrowed: tuple[str, ...]  # what it takes from the target
    parameters: int
    bytes: int
    quantization: str | None = None  # what it was rounded to while loading

    def __str__(self) -> str:
        layers = [layer for layer in self.aux_layers if layer != FINAL_STATE]
        parts = [f"the inputs of target layers {layers}"] if layers else []
        parts += ["the target's final state"] * (FINAL_STATE in self.aux_layers or not layers)
        reads = " and ".join(parts)
        return (
            f"{self.kind} head ({self.dialect}, {self.parameters:,} parameters): reads {reads}, "
            f"borrows {' and '.join(self.borrowed) or 'nothing'}"
        )


def describe(
    head: AnyHead,
    target: Target,
    folder: Path,
    dialect: str,
    *,
    ambiguous: bool = False,
    copied_output: bool = False,
    quantization: str | None = None,
) -> HeadReading:
    config = head.config
    weights = [slot[...] for slot in named_variables(head).values() if isinstance(slot, nnx.Param)]
    borrowed = {
        "embedding": not config.own_embedding,
        "output layer": not config.own_output or copied_output,
        "KV cache": any(layer.shares_kv for layer in config.layers),
    }
    others = other_readings(config.aux_layers, len(target.layers))
    return HeadReading(
        folder=str(folder),
        kind=config.title,
        dialect=dialect,
        aux_layers=() if config.aux_layers == (FINAL_STATE,) else config.aux_layers,
        ambiguous=ambiguous and bool(others),
        other_readings=others,
        borrowed=tuple(part for part, is_borrowed in borrowed.items() if is_borrowed),
        parameters=sum(weight.size for weight in weights),
        bytes=sum(weight.nbytes for weight in weights),
        quantization=quantization,
    )
