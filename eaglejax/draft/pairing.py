"""Whether a head was made for a given target, as far as shapes can tell."""

from eaglejax.draft.kinds import AnyConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import LayerConfig, TargetConfig


def check_pair(
    head: AnyConfig, target: TargetConfig, source: object, trained_depth: int | None = None
) -> None:
    """`trained_depth` is the layer count of the head's own target, where that is known."""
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
        kept = {_kv(layer) for layer in target.kv_layers if layer.window == reader.window}
        if kept != {_kv(reader)}:
            everything = "; ".join(dict.fromkeys(map(_kv, target.kv_layers)))
            raise EaglejaxError(
                f"{source}: this head was made for another target: it reads {_kv(reader)}, "
                f"but the target keeps {everything}"
            )


def _kv(layer: LayerConfig) -> str:
    window = f"a window of {layer.window}" if layer.window else "no window"
    return f"{layer.kv_heads} KV heads of size {layer.head_size} with {window}"
