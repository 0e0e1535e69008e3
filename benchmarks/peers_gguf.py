"""A Llama checkpoint as a GGUF file with no tokenizer, since the peers are all given token ids."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (lets NumPy read bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(folder: Path, precision: str, path: Path) -> None:
    """`precision` is that of the matrices: F16, BF16 or Q8_0."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise SystemExit("only a Llama with a plain rope_theta can be converted for llama.cpp")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    head_size = config.get("head_dim") or config["hidden_size"] // heads

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, stored in load_file(shard).items():
            weight = stored.astype(np.float32)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _pair_neighbours(weight, head_size)
            kind = gguf.GGMLQuantizationType[precision if weight.ndim == 2 else "F32"]
            its_name = names.get_name(name, try_suffixes=[".weight"])
            writer.add_tensor(its_name, gguf.quantize(weight, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_neighbours(weight: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp's RoPE turns neighbouring rows together; transformers' turns a head's halves."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)
