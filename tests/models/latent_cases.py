"""Quantised checkpoints with latent attention, and Transformers' model of what they stand for."""

import json

from safetensors.numpy import load_file

from tests.models.references import random_model, transformers
from tests.quantised.packers import fp8, write_both

LATENT_CASES = ("deepseek", "deepseek-one-query-projection", "glm-flash")
# As in DeepSeek-V3, the rows of `kv_a_proj_with_mqa` end in half a block: here, 24 of them.
BLOCK_FP8 = fp8((16, 16), "weight_scale_inv").stating(fmt="e4m3", activation_scheme="dynamic")


def write_quantised(folder, form=BLOCK_FP8, case="deepseek"):
    """The quantised folder, and the model that has the packer's own reading of its codes."""
    random_model(case).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    packed, plain = write_both(folder, config, tensors, form, lambda name: "_proj" in name and form)
    return packed, transformers.AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
