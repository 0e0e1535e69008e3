"""Telling a head's folder from a target's."""

from pathlib import Path

from eaglejax.models.checkpoint import is_single_file, open_checkpoint
from eaglejax.models.saved import Saved
from eaglejax.models.settings import Settings

_HEAD_KEYS = (
    "draft_vocab_size",
    "dflash_config",
    "target_layer_ids",
    "eagle_config",
    "speculators_config",
    "transformer_layer_config",
    "backbone_hidden_size",
)
_HEAD_TENSORS = ("fc.", "fusion_fc.", "midlayer.")


def is_head(folder: Path) -> bool:
    if saved := Saved.find(folder):
        return saved.kind == "head"
    config = Settings.read(folder / "config.json")
    names = (config.text("model_type", ""), *config.texts("architectures"))
    if any(key in config for key in _HEAD_KEYS) or any("eagle" in name.lower() for name in names):
        return True
    # An EAGLE-1 head has the config of a target. Shards are left shut: no such head has them,
    # and a target's may not all be downloaded yet.
    tensors = open_checkpoint(folder) if is_single_file(folder) else {}
    return any(name.startswith(_HEAD_TENSORS) for name in tensors)
