"""`EngineArgs`: the one declaration of the arguments of `LLM`, `AsyncLLM` and the commands."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike, path
from typing import Any, Concatenate, ParamSpec, cast

from eaglejax.errors import (
    INT32_MAX,
    EaglejaxError,
    check_flag,
    check_integer,
    check_names,
    check_number,
    check_seed,
    short_repr,
)
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.utils.unsupported import refuses_other_arguments

Arguments = ParamSpec("Arguments")

MODEL, MEMORY, EXECUTION = "Model", "Batching and memory", "Execution"  # the groups in `--help`
# vLLM's names, and what each makes `PoolSizes.kv_dtype`.
KV_CACHE_DTYPES = {"auto": None, "fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn"}


def _argument(default: Any, help_text: str, group: str = MODEL) -> Any:
    return field(default=default, metadata={"help": help_text, "group": group})


@dataclass(frozen=True)
class EngineArgs:
    """Which models to load and how to run them. The names are vLLM's; see `docs/settings.md`."""

    model: str | PathLike = _argument(DEFAULT_MODEL, "A Hub name or a folder.")
    speculative_config: str | Mapping[str, Any] | None = _argument(
        "auto", "The drafter: a JSON object, auto, or null for none."
    )
    dtype: str = _argument("auto", "auto, float32, bfloat16 or float16.")
    max_model_len: int | None = _argument(None, "The longest prompt plus answer.", MEMORY)
    max_num_seqs: int | None = _argument(None, "Sequences in the batch at once.", MEMORY)
    max_num_batched_tokens: int | None = _argument(None, "Tokens in one step.", MEMORY)
    block_size: int | None = _argument(None, "Tokens in a KV page.", MEMORY)
    num_blocks: int | None = _argument(None, "Pages in the KV pool.", MEMORY)
    gpu_memory_utilization: float = _argument(
        0.9, "The share of the device's memory to use.", MEMORY
    )
    enable_prefix_caching: bool = _argument(True, "Reuse the KV of prefixes seen before.", MEMORY)
    tensor_parallel_size: int = _argument(1, "Devices that share the model.", EXECUTION)
    enforce_eager: bool = _argument(False, "Run op by op, to debug.", EXECUTION)
    attention_backend: str = _argument("auto", "auto, xla, tpu, gpu or mosaic.", EXECUTION)
    seed: int | None = _argument(None, "Seeds the requests that have no seed.", EXECUTION)
    revision: str | None = _argument(None, "The model's branch, tag or commit on the Hub.")
    trust_remote_code: bool = _argument(False, "Either way, a model's code is never run.")
    logprobs_mode: str = _argument("raw_logprobs", "raw_logprobs or processed_logprobs.", EXECUTION)
    quantization: str | None = _argument(
        None, "int8, fp8 or w8a8_fp8: round while loading, which changes answers."
    )
    override_generation_config: Mapping[str, Any] | None = _argument(
        None, "Keys of generation_config.json; null removes one."
    )
    trust_special_tokens: bool = _argument(
        False, "Read special tokens spelt in a message as tokens, not as text."
    )
    weight_format: str = _argument(
        "auto", "auto, stored or 12bit: how a Hopper GPU holds the weights.", MEMORY
    )
    kv_cache_dtype: str = _argument(
        "auto", "auto, or fp8 to hold twice the tokens, which changes answers.", MEMORY
    )
    download_dir: str | PathLike | None = _argument(
        None, "Where models from the Hub are kept, if not in Hugging Face's cache."
    )
    chat_template: str | PathLike | None = _argument(
        None, "A Jinja file, or its text, to use in place of the model's chat template."
    )

    def __post_init__(self) -> None:
        # These import JAX, which `--help` must not wait for.
        from eaglejax.checkpoint.quantised.rounding import (
            W8A8,
            check_quantization_name,
            no_speculation_with_w8a8,
        )
        from eaglejax.decode.state import check_logprobs_mode
        from eaglejax.decode.weight_format import check_weight_format
        from eaglejax.ops.attention.backends import check_backend

        for name in ("max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, INT32_MAX)
        if self.max_model_len is not None:
            check_integer("max_model_len", self.max_model_len, 2)
        check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        check_integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        check_flag("enable_prefix_caching", self.enable_prefix_caching)
        check_flag("enforce_eager", self.enforce_eager)
        check_flag("trust_remote_code", self.trust_remote_code)
        check_flag("trust_special_tokens", self.trust_special_tokens)
        check_backend(self.attention_backend)
        check_logprobs_mode(self.logprobs_mode)
        check_quantization_name(self.quantization)
        if self.quantization == W8A8 and self.speculative_config is not None:
            raise no_speculation_with_w8a8()
        check_seed(self.seed)
        check_weight_format(self.weight_format)
        check_names("kv_cache_dtype", [self.kv_cache_dtype], tuple(KV_CACHE_DTYPES))
        if not isinstance(self.download_dir, str | PathLike | None) or self.download_dir == "":
            raise EaglejaxError(f"download_dir is a folder, not {short_repr(self.download_dir)}")

    @property
    def hub_cache(self) -> str | None:
        """The folder that `download_dir` names, or None for Hugging Face's own."""
        return (
            None if self.download_dir is None else path.abspath(path.expanduser(self.download_dir))
        )

    @property
    def kv_dtype(self) -> str | None:
        """The dtype of the KV pools, or None if it is that of the model's arithmetic."""
        return KV_CACHE_DTYPES[self.kv_cache_dtype]


def takes_arguments_of(
    source: Callable[Arguments, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Show `source`'s arguments as those of an `__init__`, to `help` and to type checkers."""

    def decorate(init: Any) -> Any:
        own = list(inspect.signature(init).parameters.values())[:2]  # `self`, and `model`
        others = list(inspect.signature(source).parameters.values())[1:]
        init.__signature__ = inspect.Signature(own + others)
        return refuses_other_arguments(init)

    return cast(Any, decorate)
