"""Reading MTP layers from a target's checkpoint.

DeepSeek and GLM number them on from the target's last layer. Qwen keeps them apart, under `mtp.`,
where all share one input projection and its norms.
"""

import re
from itertools import product
from pathlib import Path

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.families.base import FULL
from eaglejax.checkpoint.files import UNINDEXED_MTP_FILES, open_checkpoint
from eaglejax.checkpoint.names import mtp_layer_numbers, stack_experts
from eaglejax.checkpoint.saved import Saved
from eaglejax.checkpoint.source import is_head
from eaglejax.checkpoint.tensors import Tensors
from eaglejax.draft.loading.checks import check_pair
from eaglejax.draft.mtp.model import MtpConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig
from eaglejax.utils.json_config import JsonConfig

_IN_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # of the target's own tables
_MTP_FAMILY_KEYS = ("num_nextn_predict_layers", "kv_lora_rank", "linear_num_value_heads")
_QWEN_PREFIX = "mtp."
_SHARED = re.compile(r"mtp\.(?!layers\.|embed_tokens\.|lm_head\.)")
_SHARED_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


def is_mtp(config: JsonConfig, stored: Tensors, folder: Path) -> bool:
    """Whether a folder that was given as a head is really a target with MTP layers."""
    keys = config | config.section("text_config")
    has_key = any(key in keys for key in _MTP_FAMILY_KEYS) and not is_head(folder)
    return (
        has_key
        or is_qwen_layout(stored)
        or any(name.endswith(".eh_proj.weight") for name in stored)
    )


def is_qwen_layout(stored: Tensors) -> bool:
    return any(name.startswith(f"{_QWEN_PREFIX}fc.") for name in stored)


def open_with_mtp(folder: Path) -> Tensors:
    """Open a checkpoint's tensors. If it has no MTP layers, add those of an MTP file beside it."""
    stored = open_checkpoint(folder)
    has_layers = is_qwen_layout(stored) or mtp_layer_numbers(stored)
    if has_layers or not any((folder / name).is_file() for name in UNINDEXED_MTP_FILES):
        return stored
    return open_checkpoint(folder, UNINDEXED_MTP_FILES) | stored


def has_mtp_layers(folder: Path, target: TargetConfig) -> bool:
    """Whether a target stores MTP layers. Most tools that save one drop them, but keep the key."""
    if not target.mtp_layers or Saved.find(folder):
        return False
    stored = open_with_mtp(folder)
    return is_qwen_layout(stored) or len(target.layers) in mtp_layer_numbers(stored)


def mtp_config(config: JsonConfig, target: TargetConfig) -> MtpConfig:
    """Derive the MTP layers' config from that of the checkpoint that holds them."""
    owner = target_config(config)
    if not owner.mtp_layers:
        raise config.error("it states no MTP layers that eaglejax can run")
    if (config | config.section("text_config")).flag("mtp_use_dedicated_embeddings"):
        raise config.error("'mtp_use_dedicated_embeddings' is not supported")
    count = owner.mtp_layers
    routed = JsonConfig({"num_hidden_layers": count, "first_k_dense_replace": 0})
    routed |= JsonConfig({"layer_types": [FULL] * count, "mlp_layer_types": ["sparse"] * count})
    if "text_config" in config:
        routed = JsonConfig({"text_config": (config.section("text_config") | routed).values})
    head = MtpConfig(target_config(config | routed).layers, owner.vocab_size, target.dtype)
    check_pair(head, target, config.source, len(owner.layers))
    return head


def mtp_tensors(stored: Tensors, depth: int, count: int, source: object) -> Tensors:
    """Select the tensors of the first `count` MTP layers. More than that may be stored."""
    first, prefix = (0, _QWEN_PREFIX) if is_qwen_layout(stored) else (depth, "")
    layers = tuple(f"{prefix}layers.{first + index}." for index in range(count))
    own = {
        name: tensor
        for name, tensor in stored.items()
        if name.startswith(layers) and not name.endswith(_COPIES)
    }
    if not own:
        raise EaglejaxError(
            f"{source} holds no MTP layers, though its config states some: "
            f"no tensor's name begins with 'model.layers.{depth}.' or 'mtp.fc.'"
        )
    own |= {name: tensor for name, tensor in stored.items() if _SHARED.match(name)}
    for index, module in product(range(count), _SHARED_NAMES):
        if shared := stored.get(qwen_name(f"layers.0.{module}.weight")):
            own[qwen_name(f"layers.{index}.{module}.weight")] = shared
    return stack_experts(own, source)


def deepseek_name(depth: int, name: str) -> str:
    return _IN_LAYER.sub(lambda found: f"layers.{depth + int(found[1])}.{found[2]}", name)


def qwen_name(name: str) -> str:
    """Return Qwen's name for a tensor. Layer 0 takes the shared ones, and later layers copies."""
    module = name.removeprefix("layers.0.").removesuffix(".weight")
    return _QWEN_PREFIX + (f"{_SHARED_NAMES[module]}.weight" if module in _SHARED_NAMES else name)
