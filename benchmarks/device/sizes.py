"""The models and sizes of each step: for a real device, or for a rehearsal on a CPU."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from eaglejax.presets import PRESETS, preset_names, read_config

TINY = {
    "hidden_size": 32,
    "backbone_hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "head_dim": 16,
    "global_head_dim": 16,
    "num_attention_heads": 8,
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "num_experts": 8,
    "n_routed_experts": 8,
    "vocab_size": 256,
    "draft_vocab_size": 128,
    "max_position_embeddings": 2048,
    "mask_token_id": 255,
    "target_layer_ids": [0],
}


class Format(NamedTuple):
    """A way to hold the target's weights or its KV."""

    arguments: Mapping[str, Any] = {}  # of `LLM`
    checkpoint: Mapping[str, Any] | None = None  # its `quantization_config`
    target_ms: tuple[float | None, float | None] = (None, None)  # a plain step; a 32-node round

    @contextmanager
    def preset(self, name: str, layers: int | None = None) -> Iterator[str]:
        """Give a config file for the preset's target, or its first `layers`, as this checkpoint."""
        preset = read_config(name)
        target = preset.shapes["target"]
        if self.checkpoint is not None:
            target["quantization_config"] = dict(self.checkpoint)
        if layers is not None:
            target.get("text_config", target)["num_hidden_layers"] = layers
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "preset.yaml"
            path.write_text(yaml.dump(preset.arguments | {"shapes": preset.shapes}))
            yield str(path)


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FORMATS = {
    "12bit": Format({"weight_format": "12bit"}, target_ms=(5.2, 6.9)),
    "fp8": Format({"quantization": "fp8"}, target_ms=(4.2, 5.8)),
    "block-fp8": Format(checkpoint=BLOCK_FP8, target_ms=(4.2, 5.8)),
    "4bit": Format(checkpoint=AWQ, target_ms=(3.1, 4.6)),
    "int8": Format({"quantization": "int8"}),
    "stored": Format({"weight_format": "stored"}),
    "fp8-kv": Format({"kv_cache_dtype": "fp8"}),
}
PACKED_FORMATS = ("12bit", "fp8", "block-fp8", "int8", "4bit")  # the first is stored as bfloat16
# The field of `Sizes` that names the preset, its format, and the most floors for a plain step.
LAYERS = {
    "recurrent": ("recurrent", Format(), 1.25),
    "latent": ("latent", Format(), 2.0),
    "experts": ("experts", Format(), 2.0),
    "experts-fp8": ("experts", FORMATS["block-fp8"], None),
    "experts-4bit": ("experts", FORMATS["4bit"], None),
}


@dataclass(frozen=True)
class Sizes:
    large: str = "qwen3-8b"  # these six are presets
    dflash: str | None = "qwen3-8b-dflash"  # the large target with a DFlash head
    small: str = "qwen3-1.7b"
    experts: str = "qwen3-30b-a3b"
    recurrent: str = "qwen3.5-27b"
    latent: str = "glm-4.7-flash"
    layer_batches: tuple[int, ...] = (1, 16)
    context: int = 1024
    nodes: tuple[int, ...] = (32, 64)  # of the default trees to time; most steps take the first
    rounds: int = 32  # in each timed call
    sampled_tokens: int = 100
    long_prompt: int = 8192
    crowd: tuple[int, int, int] = (512, 128, 128)  # requests, and each one's prompt and answer
    limits: Mapping[str, int] = field(default_factory=dict)  # on the `LLM` that serves it
    sampler_batches: tuple[int, ...] = (1, 128)
    rollout_batches: tuple[int, ...] = (8, 64)
    rollout_context: int = 256
    rollout_answer: int = 128
    matmul_tokens: tuple[int, ...] = (1, 32, 128, 512)
    attention_contexts: tuple[int, ...] = (512, 2048, 8192, 32768)
    attention_layers: int = 32
    copy_bytes: int = 2**31
    is_rehearsal: bool = False

    @classmethod
    def of(cls, large: str) -> "Sizes":
        dflash = f"{large}-dflash"
        return cls(large, dflash if dflash in preset_names() else None)

    @classmethod
    def rehearsal(cls, folder: Path) -> "Sizes":
        dense = tiny_preset(cls.large, folder)
        return cls(
            large=dense,
            dflash=tiny_preset(str(cls.dflash), folder),
            small=dense,
            experts=tiny_preset(cls.experts, folder),
            recurrent=tiny_preset(cls.recurrent, folder, layers=2),
            latent=tiny_preset(cls.latent, folder, layers=2),
            layer_batches=(1, 2),
            context=2,
            nodes=(4, 8),
            rounds=4,
            sampled_tokens=16,
            long_prompt=40,
            crowd=(3, 8, 8),
            limits={"max_num_seqs": 1, "max_num_batched_tokens": 8},  # few programs to warm up
            sampler_batches=(1, 2),
            rollout_batches=(2,),
            rollout_context=16,
            rollout_answer=8,
            matmul_tokens=(1,),
            attention_contexts=(512,),
            attention_layers=1,
            copy_bytes=2**20,
            is_rehearsal=True,
        )


def tiny_preset(name: str, folder: Path, layers: int = 1) -> str:
    """Write a config file with the preset's kinds of layers, as few and as narrow as will run."""
    whole = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
    preset = _shrunk(whole, TINY | {"num_hidden_layers": layers})
    if (preset.get("speculative_config") or {}).get("method") == "eagle3":
        preset["speculative_config"]["aux_layers"] = [0, 0, 0]
    (path := folder / f"{name}.yaml").write_text(yaml.dump(preset))
    return str(path)


def _shrunk(shapes: dict[str, Any], tiny: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _shrunk(value, tiny) if isinstance(value, dict) else tiny.get(key, value)
        for key, value in shapes.items()
    }
