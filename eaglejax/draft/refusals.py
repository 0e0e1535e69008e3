"""Drafters that look like EAGLE heads but that we cannot run, refused by name."""

from dataclasses import dataclass

from eaglejax.draft.dialects import architectures_of, dialect_of, flatten
from eaglejax.draft.stored import StoredHead
from eaglejax.models.quantised.config import read_scheme
from eaglejax.models.settings import Settings


@dataclass(frozen=True)
class Unsupported:
    what: str
    names: tuple[str, ...] = ()  # parts of an architecture or model type, in lower case
    keys: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()


_LAYER_TYPES = ("llama", "qwen2", "qwen3")
_UNSUPPORTED = (
    Unsupported("P-EAGLE heads", ("peagle",), ("parallel_drafting",), ("mask_hidden*",)),
    Unsupported(
        "heads with latent attention (MLA)", ("deepseek",), ("kv_lora_rank",), ("*kv_a_*",)
    ),
    Unsupported("DFlash drafters", ("dflash",), ("dflash_config",)),
    Unsupported("Medusa heads", ("medusa",), ("medusa_num_heads",)),
    Unsupported("heads with 'use_mtp_layernorm'", keys=("use_mtp_layernorm",)),
)


def refuse_unsupported(config: Settings, stored: StoredHead) -> None:
    flat = flatten(config)
    algorithm, layer_type = (
        flat.text("speculators_model_type", ""),
        flat.text("model_type", "llama"),
    )
    names = " ".join((algorithm, layer_type, *architectures_of(config))).lower()
    for kind in _UNSUPPORTED:
        if (
            any(name in names for name in kind.names)
            or any(flat.values.get(key) for key in kind.keys)
            or any(stored.has(pattern) for pattern in kind.tensors)
        ):
            raise config.error(f"{kind.what} are not supported")
    read_scheme(flat)  # which refuses a format that cannot be loaded
    if flat.index("parallel_draft_step", 1) > 1:
        raise config.error("parallel drafting (P-EAGLE, 'parallel_draft_step') is not supported")
    if algorithm not in ("", "eagle", "eagle3"):
        raise config.error(f"speculators of type {algorithm!r} are not supported")
    if dialect_of(config).typed_layers and layer_type not in _LAYER_TYPES:
        raise config.error(f"heads with layers of type {layer_type!r} are not supported")
