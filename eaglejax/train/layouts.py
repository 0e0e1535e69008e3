"""What each layout can say of a head, such that the engines that read it run the same head."""

from collections.abc import Iterator

from eaglejax.draft.head import HeadConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.rope import Rope

LAYOUTS = ("speculators", "specforge", "eaglejax")  # "auto" takes the first that fits


def choose_layout(asked: str, head: HeadConfig, target: TargetConfig) -> str:
    if asked == "auto":
        return next(name for name in LAYOUTS if not any(_misfits(name, head, target)))
    if misfits := list(_misfits(asked, head, target)):
        raise EaglejaxError(
            f"the {asked} layout cannot hold a head with {' or '.join(misfits)}: leave out --layout"
        )
    return asked


def _misfits(layout: str, head: HeadConfig, target: TargetConfig) -> Iterator[str]:
    if layout == "eaglejax":
        return
    layer, aux = head.layers[0], list(head.aux_layers)
    features = {
        "EAGLE-1's shape": head.method != "eagle3",
        "several layers": len(head.layers) > 1,
        # Engines collect each state once, in layer order.
        f"aux layers {aux}": len(aux) != 3 or aux != sorted(set(aux) - {FINAL_STATE}),
        "biases": head.fc_bias or layer.qkv_bias or layer.output_bias or layer.mlp_bias,
        "scaled or partial RoPE": layer.rope != Rope(layer.rope.theta),
        f"the activation {layer.activation}": layer.activation != "silu",
        "a sliding window": layer.window is not None,
        "no final norm": not head.final_norm,
        "no output layer of its own": not head.own_output,
        # Transformers' Llama config refuses it, even with a `head_dim`.
        f"a width that its {layer.heads} heads do not divide": layer.hidden_size % layer.heads > 0,
    }
    if layout == "specforge":
        features |= {
            "the target's embedding or last layer as an aux state": (
                min(aux) == 0 or max(aux) >= len(target.layers)
            ),
            "norms on queries and keys": layer.qk_norm,
            "norm_before_residual": head.norm_before_residual,
            "norm_before_fc": head.norm_before_fc,
        }
    yield from (name for name, present in features.items() if present)
