"""Checking the arguments of `generate` and `score`: shapes always, and values unless traced."""

import math
from collections.abc import Callable, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Int32, PRNGKeyArray, Shaped

from eaglejax.config import PLAIN, SpeculativeConfig
from eaglejax.decode.setup import device_defaults
from eaglejax.decode.state import Models
from eaglejax.decode.token_budget import TokenBudget, token_budget
from eaglejax.draft.loading.checks import check_pair
from eaglejax.draft.registry import AnyHead, check_draft_size, check_kv_sharing, select_drafter
from eaglejax.errors import (
    INT32_MAX,
    SAMPLING_CHECKS,
    EaglejaxError,
    check_integer,
    check_token_ids,
    short_repr,
)
from eaglejax.mesh import DATA, axis_size, mesh_of
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import model_devices
from eaglejax.models.target import Target
from eaglejax.sampling import Sampler, usable_temperature

# What brings each legal value into the range where 32 bits keep its meaning.
BOUNDS: dict[str, Callable[[Any], Any]] = {
    "temperature": usable_temperature,
    "top_k": lambda top_k: top_k.clip(0, INT32_MAX),
}


def check_32_bits() -> None:
    if jax.config.values["jax_enable_x64"]:
        raise EaglejaxError("decoding needs JAX's 32-bit defaults: turn jax_enable_x64 off")


def checked_models(
    caller: str,
    target: Target,
    head: AnyHead | None,
    speculative_config: Mapping[str, Any] | None,
    prompt_ids: ArrayLike = 0,
) -> tuple[Models, TokenBudget]:
    """Pair the target with its drafter, and choose the token budget for these prompts."""
    if not isinstance(target, Target) or not isinstance(head, AnyHead | None):
        raise EaglejaxError(f"{caller} takes what load_target and load_head return")
    check_32_bits()
    config = None
    if head is not None or speculative_config is not None:
        config = SpeculativeConfig.parse({} if speculative_config is None else speculative_config)
        if config.model is not None:
            raise EaglejaxError(f"{caller} loads nothing: pass load_head's result as `head`")
        if config.enforce_eager:
            raise EaglejaxError(f"{caller} has no enforce_eager: call it under jax.disable_jit()")
    if head is not None:
        check_pair(head.config, target.config, "head")
        check_kv_sharing(head.config, config, model_devices(target))
    check_draft_size(config, model_devices(target))
    drafter, configured = select_drafter(config, head), PLAIN if config is None else config.shape
    models = Models(target, drafter)
    batch = _rows_on_a_device(models, prompt_ids)
    return models, token_budget(models, configured, batch, device_defaults())


def _rows_on_a_device(models: Models, prompt_ids: ArrayLike) -> int:
    """Count the rows that share one read of the weights: those at one index of the data axis."""
    tokens = jnp.atleast_2d(as_array("prompt_ids", prompt_ids))  # `checked_prompts` judges them
    return max(math.ceil(len(tokens) / axis_size(mesh_of((models, tokens)), DATA)), 1)


def checked_prompts(
    prompt_ids: ArrayLike, prompt_lengths: ArrayLike, new_tokens: int, config: TargetConfig
) -> tuple[Int32[Array, "batch width"], Int32[Array, "batch"]]:
    tokens, lengths = (
        as_array("prompt_ids", prompt_ids),
        as_array("prompt_lengths", prompt_lengths),
    )
    if tokens.ndim != 2 or lengths.shape != tokens.shape[:1]:
        raise EaglejaxError(
            "prompt_ids must be [batch, width] and prompt_lengths [batch], "
            f"not {list(tokens.shape)} and {list(lengths.shape)}"
        )
    if tokens.size == 0:
        raise EaglejaxError("the prompts are empty")
    if not all(jnp.issubdtype(array.dtype, jnp.integer) for array in (tokens, lengths)):
        raise EaglejaxError("prompt_ids and prompt_lengths must be integers")

    longest = width = tokens.shape[1]
    if (known_lengths := known_value(prompt_lengths)) is not None:
        longest = int(known_lengths.max())
        if known_lengths.min() < 1:
            raise EaglejaxError(f"prompt {known_lengths.argmin()} is empty")
        if longest > width:
            raise EaglejaxError(f"a prompt length of {longest} exceeds prompt_ids' width, {width}")
        check_unpadded_ids("prompt_ids", prompt_ids, known_lengths, config.vocab_size)
    if longest + new_tokens > config.max_positions:
        raise EaglejaxError(
            f"a prompt of {longest} tokens and {new_tokens} new ones exceed "
            f"the model's context of {config.max_positions}"
        )
    return tokens.astype(jnp.int32), jnp.clip(lengths, 0, width).astype(jnp.int32)


def checked_stop_ids(eos_token_ids: Any, config: TargetConfig) -> Int32[Array, "stops"]:
    if eos_token_ids is None:
        return jnp.asarray(config.eos_token_ids, jnp.int32)
    if isinstance(eos_token_ids, Set):
        eos_token_ids = list(eos_token_ids)
    stop_ids = as_array("eos_token_ids", eos_token_ids)
    if (known := known_value(eos_token_ids)) is not None:
        check_token_ids(known.ravel().tolist(), config.vocab_size, "eos_token_ids")
    return stop_ids.astype(jnp.int32).ravel()


def checked_pad_id(pad_token_id: ArrayLike) -> Int32[Array, ""]:
    """Check the padding id, which need not be a token: -100 is common."""
    if (known := known_value(pad_token_id)) is not None:
        check_integer("pad_token_id", known.tolist(), -INT32_MAX - 1, INT32_MAX)
    if (pad_id := jnp.asarray(pad_token_id, jnp.int32)).ndim:
        raise EaglejaxError(f"pad_token_id must be one integer, not {list(pad_id.shape)} of them")
    return pad_id


def batch_sampler(
    batch: int,
    key: PRNGKeyArray | None,
    temperature: ArrayLike,
    top_k: ArrayLike,
    top_p: ArrayLike,
    min_p: ArrayLike,
) -> Sampler:
    """Check the sampling settings, and give each row its own settings and key."""

    def per_row(name: str, setting: ArrayLike, dtype: Any) -> Array:
        return checked_per_row(name, setting, SAMPLING_CHECKS[name], dtype, batch, "prompts")

    if key is None:
        if (known := known_value(temperature)) is None or known.any():
            raise EaglejaxError("sampling needs a `key`; only temperature=0 does without")
        key = jax.random.key(0)
    if not isinstance(key, jax.Array | np.ndarray):
        raise EaglejaxError(f"key must come from jax.random.key, not be {short_repr(key)}")
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch))
    return Sampler(
        key=jax.vmap(lambda row_key: jax.random.bits(row_key, (2,), jnp.uint32))(row_keys),
        temperature=per_row("temperature", temperature, jnp.float32),
        top_k=per_row("top_k", top_k, jnp.int32),
        top_p=per_row("top_p", top_p, jnp.float32),
        min_p=per_row("min_p", min_p, jnp.float32),
    )


def check_unpadded_ids(name: str, ids: ArrayLike, lengths: np.ndarray, vocab_size: int) -> None:
    if (known := known_value(ids)) is not None:
        unpadded = known[np.arange(known.shape[1]) < lengths[:, None]]
        check_token_ids(unpadded.tolist(), vocab_size, name)


def checked_per_row(
    name: str,
    setting: ArrayLike,
    check: Callable[[str, object], None],
    dtype: Any,
    batch: int,
    rows_are: str,
) -> Shaped[Array, "batch"]:
    """Check one value, or one for each row, and broadcast it. Errors call the rows `rows_are`."""
    bound = BOUNDS.get(name, lambda values: values)
    if (known := known_value(setting)) is None:
        values = bound(jnp.asarray(setting, dtype))
    else:
        for value in known.ravel().tolist():
            check(name, value)
        values = np.asarray(bound(known.astype(np.float64)), dtype)
    if values.shape not in ((), (batch,)):
        raise EaglejaxError(f"{name} must be one value, or one for each of {batch} {rows_are}")
    return jnp.broadcast_to(values, (batch,))


def as_array(name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise EaglejaxError(
            f"{name} must be an array of integers, its rows equally long"
        ) from error


def known_value(value: ArrayLike) -> np.ndarray | None:
    """Return the value as a NumPy array, or None if this process cannot read it."""
    return np.asarray(value) if all(map(_is_readable, jax.tree.leaves(value))) else None


def _is_readable(leaf: Any) -> bool:
    """False if the array is traced, or lies partly in another process."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
