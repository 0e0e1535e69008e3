"""How large each step of the check is: for a real device, or for a rehearsal on a CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from eaglejax.presets import PRESETS

TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "backbone_hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "head_dim": 16,
    "global_head_dim": 16,
    "num_attention_heads": 8,
    "num_experts": 8,
    "n_routed_experts": 8,
    "vocab_size": 256,
    "draft_vocab_size": 128,
    "max_position_embeddings": 2048,
}


@dataclass(frozen=True)
class Sizes:
    large: str = "qwen3-8b"  # these three are presets
    small: str = "qwen3-1.7b"
    experts: str = "qwen3-30b-a3b"
    context: int = 1024
    batches: tuple[int, ...] = (8, 32, 64)
    rollout_batches: tuple[int, ...] = (8, 64)
    rollout_context: int = 256
    attention_contexts: tuple[int, ...] = (512, 2048, 8192, 32768)
    attention_layers: int = 32
    copy_bytes: int = 2**31
    is_rehearsal: bool = False

    @classmethod
    def rehearsal(cls, folder: Path) -> "Sizes":
        dense, experts = tiny_preset(cls.small, folder), tiny_preset(cls.experts, folder)
        return cls(dense, dense, experts, 16, (2,), (2,), 16, (512,), 1, 2**20, is_rehearsal=True)


def tiny_preset(name: str, folder: Path) -> str:
    """Write a config file with the preset's kinds of layers, as few and as narrow as will run."""
    preset = _shrunk(yaml.safe_load((PRESETS / f"{name}.yaml").read_text()))
    if (preset.get("speculative_config") or {}).get("method") == "eagle3":
        preset["speculative_config"]["aux_layers"] = [0, 0, 0]
    (path := folder / f"{name}.yaml").write_text(yaml.dump(preset))
    return str(path)


def _shrunk(shapes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _shrunk(value) if isinstance(value, dict) else TINY.get(key, value)
        for key, value in shapes.items()
    }
