"""Small unquantised models, as a config and tensors, to be quantised by `packers`."""

from tests.models.folders import WIDTH, llama, random_tensors

EXPERTS = 8


def mixture(inner=32):
    """A Qwen3-MoE of one layer."""
    config, tensors = llama(1)
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    shapes = {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,), "mlp.gate": (EXPERTS, WIDTH)}
    for expert in range(EXPERTS):
        shapes |= {f"mlp.experts.{expert}.{kind}_proj": (inner, WIDTH) for kind in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = WIDTH, inner
    own = random_tensors({f"model.layers.0.{name}.weight": size for name, size in shapes.items()})
    return config, {name: each for name, each in tensors.items() if ".mlp." not in name} | own
