"""Checks that a head fits its target, and is of a kind that eaglejax can run."""

from dataclasses import dataclass

from eaglejax.checkpoint.hub import Repository
from eaglejax.checkpoint.quantised.config import read_scheme, refuse_modelopt
from eaglejax.draft.loading.formats import StoredHead, architectures_of, dialect_of, flatten
from eaglejax.draft.registry import AnyConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig

_LAYER_TYPES = ("llama", "qwen2", "qwen3")
# Settings that we do not implement, each with the values at which it does nothing.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "use_mtp_layernorm": (False,),
    "parallel_draft_step": (0, 1),
    "use_swa": (False,),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
}
_ALGORITHMS = ("", "eagle", "eagle3", "peagle", "dflash", "dflash2", "dspark")


@dataclass(frozen=True)
class Unsupported:
    """A kind of head that eaglejax cannot run, and the signs by which to recognise it."""

    what: str
    names: tuple[str, ...] = ()  # parts of an architecture or model type, in lower case
    keys: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()


_UNSUPPORTED = (
    Unsupported(
        "heads with latent attention (MLA)", ("deepseek",), ("kv_lora_rank",), ("*kv_a_*",)
    ),
    Unsupported("Domino heads", ("domino",)),
    Unsupported("XPress heads", ("xpress",)),
    Unsupported("Gemma4DSparkModel heads", ("gemma4dspark",)),
    Unsupported("Gemma4Eagle3Model heads", ("gemma4eagle3",)),
    Unsupported(
        "EAGLE-3 heads whose later layers also read the embedding",
        tensors=("layers.1.hidden_norm.weight",),
    ),
    Unsupported("Medusa heads", ("medusa",), ("medusa_num_heads",)),
)


def check_pair(
    head: AnyConfig, target: TargetConfig, source: object, trained_depth: int | None = None
) -> None:
    """Raise unless the head was made for this target, as far as shapes can tell.

    `trained_depth` is the layer count of the head's own target, where that is known.
    """
    depth = len(target.layers)
    sizes = {
        "width": (head.target_hidden_size, target.hidden_size),
        "vocabulary": (head.vocab_size, target.vocab_size),
        "layer count": (trained_depth or depth, depth),
    }
    for name, (made_for, found) in sizes.items():
        if made_for != found:
            raise EaglejaxError(
                f"{source}: this head was made for another target: "
                f"one with a {name} of {made_for}, not {found}"
            )
    if max(head.aux_layers) > depth:
        raise EaglejaxError(
            f"{source}: aux layers {list(head.aux_layers)} are out of range for a target of "
            f"{depth} layers (0 to {depth})"
        )
    for reader in (layer for layer in head.layers if layer.shares_kv):
        kept = {_describe_kv(layer) for layer in target.kv_layers if layer.window == reader.window}
        if kept != {needed := _describe_kv(reader)}:
            everything = "; ".join(dict.fromkeys(map(_describe_kv, target.kv_layers)))
            raise EaglejaxError(
                f"{source}: this head was made for another target: it reads {needed}, "
                f"but the target keeps {everything}"
            )


def _describe_kv(layer: LayerConfig) -> str:
    window = f"a window of {layer.window}" if layer.window else "no window"
    return f"{layer.kv_heads} KV heads of size {layer.head_size} with {window}"


def refuse_unsupported(config: JsonConfig, stored: StoredHead, reads_type: bool = True) -> None:
    """Raise for an unsupported kind or setting. `reads_type` says if `model_type` matters."""
    flat = flatten(config)
    algorithm = flat.text("speculators_model_type", "")
    layer_type = flat.text("model_type", "llama")
    projector = flat.text("projector_type", "")
    names = " ".join((algorithm, layer_type, projector, *architectures_of(config))).lower()
    for kind in _UNSUPPORTED:
        if (
            any(name in names for name in kind.names)
            or any(flat.values.get(key) for key in kind.keys)
            or any(stored.has(pattern) for pattern in kind.tensors)
        ):
            raise config.error(f"{kind.what} are not supported")
    read_scheme(flat)  # which refuses a format that cannot be loaded
    for key, no_ops in _NO_OP_VALUES.items():
        if key in flat and flat.values[key] not in no_ops:
            raise config.error(f"heads with {key!r} set to {flat.values[key]!r} are not supported")
    if algorithm not in _ALGORITHMS:
        raise config.error(f"speculators of type {algorithm!r} are not supported")
    if reads_type and dialect_of(config).typed_layers and layer_type not in _LAYER_TYPES:
        raise config.error(f"heads with layers of type {layer_type!r} are not supported")


def refuse_files(head: Repository) -> None:
    """Raise if the files beside a head's config show an unsupported kind. Fetch no weights."""
    refuse_modelopt(head.folder)
    if "mask_embedding.pt" in head.files:
        raise EaglejaxError(f"{head}: heads with a 'mask_embedding.pt' are not supported")
