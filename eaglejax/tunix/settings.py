"""Translating tunix's `RolloutConfig`, mesh and LoRA settings into eaglejax's."""

import math
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tunix.rl.rollout.base_rollout import RolloutConfig

from eaglejax.errors import EaglejaxError, check_integer, check_number, check_seed, short_repr
from eaglejax.mesh import DATA, MODEL
from eaglejax.models.config import TargetConfig, arithmetic_dtype
from eaglejax.models.sharding import check_divides, most_devices
from eaglejax.sampling import MIN_TEMPERATURE

READ_AT_START = ("data_type", "tensor_parallel_size", "data_parallel_size")
READ_AT_EACH_CALL = (
    "max_tokens_to_generate",
    "max_prompt_length",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "eos_tokens",
    "return_logprobs",
)
# This sizes the KV cache of tunix's own sampler. Ours is sized for each call.
IGNORED = ("kv_cache_size",)


def check_config(config: RolloutConfig, initial: RolloutConfig) -> None:
    """Refuse any setting that would be ignored. `initial` is the config given to `Rollout`."""
    if not isinstance(config, RolloutConfig):
        raise EaglejaxError(
            f"rollout_config must be tunix's RolloutConfig, not {short_repr(config)}"
        )
    default = RolloutConfig()
    for name in (field.name for field in fields(RolloutConfig)):
        value = getattr(config, name)
        if name in READ_AT_EACH_CALL + IGNORED or value == getattr(default, name):
            continue
        if name not in READ_AT_START:
            raise EaglejaxError(f"eaglejax cannot honour RolloutConfig's {name}: leave it out")
        if value != getattr(initial, name):
            raise EaglejaxError(f"{name} was fixed at the start, by the training config")
    check_integer("max_tokens_to_generate", config.max_tokens_to_generate, 1)
    check_integer("max_prompt_length", config.max_prompt_length, 1)
    check_number("temperature", config.temperature, 0)


def sampling(config: RolloutConfig) -> dict[str, Any]:
    """Return `generate`'s sampling arguments. As in tunix's sampler, no `top_p` means greedy."""
    if config.top_p is None or config.top_k == 1 or config.temperature == 0:
        return {"temperature": 0.0}
    temperature = logprob_temperature(config)
    return {"temperature": temperature, "top_k": config.top_k or 0, "top_p": config.top_p}


def logprob_temperature(config: RolloutConfig) -> float:
    """Return the temperature that the trainer divides logits by, even for a greedy rollout."""
    if 0 < config.temperature < MIN_TEMPERATURE:
        raise EaglejaxError(
            f"temperature must be 0 or at least {MIN_TEMPERATURE}, not {config.temperature}"
        )
    return config.temperature or 1.0


def seed_key(seed: Any) -> PRNGKeyArray:
    """Make a key from an integer, or a typed or raw key. As in tunix's sampler, None means 0."""
    if isinstance(seed, jax.Array | np.ndarray):
        if seed.shape == () and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return seed  # type: ignore[return-value]
        if seed.ndim == 1 and seed.dtype == np.uint32:
            return jax.random.wrap_key_data(jnp.asarray(seed))
        seed = seed.tolist() if jnp.issubdtype(seed.dtype, jnp.number) else seed
    check_seed(seed)
    high, low = divmod(int(seed or 0) % 2**64, 2**32)
    return jax.random.wrap_key_data(jnp.array([high, low], jnp.uint32), impl="threefry2x32")


def rollout_dtype(config: RolloutConfig, actor: TargetConfig) -> str:
    """Choose the compute dtype: `data_type` if set, or the actor's if the device suits it."""
    if config.data_type is None:
        return arithmetic_dtype("float32" if actor.dtype == "float32" else "auto", actor)
    name = getattr(config.data_type, "__name__", config.data_type)
    return arithmetic_dtype(str(name), actor)


def rollout_mesh(config: RolloutConfig, given: Mesh, actor: TargetConfig) -> Mesh:
    """Arrange the mesh's devices as data-parallel replicas of a tensor-parallel model."""
    if not isinstance(given, Mesh) or given.empty:
        raise EaglejaxError(
            f"the rollout's mesh must be a Mesh with devices in it, not {short_repr(given)}"
        )
    tensor_parallel, replicas = config.tensor_parallel_size, config.data_parallel_size
    for name, size in (("tensor_parallel_size", tensor_parallel), ("data_parallel_size", replicas)):
        if size != -1:
            check_integer(name, size, 1)
    if tensor_parallel == replicas == -1:
        tensor_parallel = math.gcd(given.shape.get("tp", 1), most_devices(actor.layers))
    tensor_parallel = given.size // replicas if tensor_parallel == -1 else tensor_parallel
    replicas = given.size // tensor_parallel if replicas == -1 else replicas
    if tensor_parallel * replicas != given.size:
        raise EaglejaxError(
            f"tensor_parallel_size {config.tensor_parallel_size} and data_parallel_size "
            f"{config.data_parallel_size} cannot make up the rollout mesh's {given.size} devices"
        )
    check_divides(actor.layers, tensor_parallel, "the actor")
    return Mesh(given.devices.reshape(replicas, tensor_parallel), (DATA, MODEL))


def lora_alpha_of(actor: nnx.Module, alpha: float | None) -> float | None:
    """Return the given LoRA alpha, or else the actor's. Return None if it has no adapter."""
    if not jax.tree.leaves(nnx.state(actor, nnx.LoRAParam)):
        if alpha is not None:
            raise EaglejaxError("lora_alpha is stated, but the actor has no LoRA weights")
        return None
    if alpha is None:
        # qwix has no public way to ask. The probe checks whatever is found here.
        rules = getattr(getattr(actor, "_qwix_provider", None), "_rules", ())
        alphas = {rule.alpha for rule in rules if hasattr(rule, "alpha")}
        if len(alphas) != 1:
            raise EaglejaxError(
                f"the actor's LoRA must have one alpha, but {len(alphas)} were found: "
                "state the one that it uses, as functools.partial(Rollout, lora_alpha=...)"
            )
        (alpha,) = alphas
    check_number("lora_alpha", alpha, 0, above=True)
    return alpha
