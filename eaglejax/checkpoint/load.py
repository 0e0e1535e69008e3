"""Load a target: find its files, read its config, map its tensors to ours and place them."""

from dataclasses import replace
from functools import partial

from jax.sharding import Mesh
from jax.typing import DTypeLike

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.files import open_checkpoint
from eaglejax.checkpoint.generation_config import SUPPRESSING_KEYS, suppressed_ids
from eaglejax.checkpoint.hub import ModelName
from eaglejax.checkpoint.lora import merge_adapter, refuse_quantised_base
from eaglejax.checkpoint.names import (
    EMBEDDING,
    OUTPUT,
    arrange_delta_nets,
    stack_experts,
    used_tensors,
)
from eaglejax.checkpoint.quantised.config import read_scheme, refuse_modelopt
from eaglejax.checkpoint.quantised.formats import gather_quantised
from eaglejax.checkpoint.quantised.rounding import (
    W8A8,
    apply_quantization,
    check_fp8_matmul,
    check_quantization,
)
from eaglejax.checkpoint.saved import Saved
from eaglejax.checkpoint.source import Source, find_source, is_head
from eaglejax.checkpoint.tensors import Tensors
from eaglejax.checkpoint.weights import load_weights
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import MODEL, axis_size
from eaglejax.models.config import TargetConfig, arithmetic_dtype, weight_dtype, with_param_dtype
from eaglejax.models.sharding import check_divides, check_mesh
from eaglejax.models.target import Target
from eaglejax.tokenizer.files import tokenizer_eos_ids
from eaglejax.utils.json_config import JsonConfig


def load_target(
    model: ModelName | Source,
    dtype: str = "auto",
    mesh: Mesh | None = None,
    param_dtype: DTypeLike | None = None,
    revision: str | None = None,
    quantization: str | None = None,
) -> Target:
    """Load a supported model, or a LoRA adapter merged into one, by Hub name or folder.

    `dtype="auto"` keeps the checkpoint's weights unrounded, and computes in bfloat16 where the
    device has it; on an older GPU it is "float16", if the model allows. "float32", "bfloat16" and
    "float16" set both weights and arithmetic. `param_dtype` sets the weights alone: to train
    them, make it "float32". The weights are sharded over the "model" axis of `mesh`, and
    replicated over its other axes. `revision` is a branch, tag or commit on the Hub.

    `quantization="int8"` or "fp8" quantises each matrix as it is read. Quantised matrices stay
    quantised whatever `dtype` is; "float32" then keeps their inputs in float32 too. "w8a8_fp8" is
    "fp8" with FP8 activations in steps of over 128 tokens, for decoding with no drafter.
    """
    check_mesh(mesh)
    source = find_source(model, revision)
    # The config comes first, so that a model that cannot work costs no long download.
    config, saved = read_target_config(source, dtype)
    settings = JsonConfig() if saved else JsonConfig.read(source.folder / "config.json")
    check_quantization(quantization, settings, source)
    if quantization == W8A8:
        check_fp8_matmul(config.dtype)
    scheme = read_scheme(settings)
    if param_dtype is not None and (quantization or scheme):
        raise EaglejaxError("param_dtype cannot apply to quantised weights, which stay packed")
    arithmetic, held = with_param_dtype(dtype, config.dtype, param_dtype)
    config = replace(config, dtype=arithmetic)
    check_divides(config.layers, axis_size(mesh, MODEL), "the target")
    stored = saved.tensors() if saved else open_checkpoint(source.base.with_weights())
    tensors = used_tensors(stored, config)
    tensors = stack_experts(gather_quantised(tensors, settings, source), source)
    if source.adapter:
        config, tensors = merge_adapter(source.adapter, tensors, config)
        config = _with_token_ids(config, source)  # EOS may be a token that the adapter adds
        # Merged weights have no stored dtype to keep, so use the arithmetic's.
        held = config.dtype if held == "auto" else held
    config, tensors = _resolve_tying(config, tensors)
    if not saved:
        tensors = arrange_delta_nets(tensors, config, source)
    tensors = apply_quantization(tensors, quantization, dtype != "float32", scheme)
    float_dtype = partial(weight_dtype, dtype=held)
    return load_weights(partial(Target, config), tensors, float_dtype, source, mesh=mesh)


def read_target_config(model: ModelName | Source, dtype: str) -> tuple[TargetConfig, Saved | None]:
    """Read a target's config without fetching weights. Also return its `Saved`, if it is one."""
    source = find_source(model)
    if is_head(source.folder):
        raise EaglejaxError(f"{source} is a draft head, not a target: load it beside its target")
    if saved := Saved.find(source.folder):
        config = saved.config(TargetConfig)
        config = replace(config, dtype=arithmetic_dtype(dtype, config))
    else:
        settings = JsonConfig.read(source.folder / "config.json")
        config = target_config(settings, dtype)
        refuse_modelopt(source.folder)
        refuse_quantised_base(source, settings)
    return _with_token_ids(config, source), saved


def _with_token_ids(config: TargetConfig, source: Source) -> TargetConfig:
    """Add the EOS ids and the suppressed ids to `config`.

    As in vLLM, EOS is a set: the configured ids and the tokenizer's, if the model can emit them.
    """
    generation = source.generation_settings()
    eos_ids = generation.token_ids("eos_token_id") or config.eos_token_ids
    if not generation.values.keys().isdisjoint(SUPPRESSING_KEYS):  # else keep a saved model's
        suppressed = suppressed_ids(generation, eos_ids, config.vocab_size)
        config = replace(config, suppressed_ids=suppressed)
    ids = dict.fromkeys((*eos_ids, *tokenizer_eos_ids(source.tokenizer_folder)))
    return replace(config, eos_token_ids=tuple(i for i in ids if i < config.vocab_size))


def _resolve_tying(config: TargetConfig, tensors: Tensors) -> tuple[TargetConfig, Tensors]:
    """Keep one copy of a tied embedding, which may be stored under either name or both."""
    if not config.tied_embeddings or OUTPUT not in tensors:
        return config, tensors
    tied = dict(tensors)
    output = tied.pop(OUTPUT)
    if tied.setdefault(EMBEDDING, output).equals(output):
        return config, tied
    # Two different tables: like Transformers, trust the tensors over the config.
    return replace(config, tied_embeddings=False), tensors
