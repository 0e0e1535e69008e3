"""The configs that describe a model, and the rules for the `dtype` option.

Configs are hashable, and static under `jax.jit`. Saved models store their class and field names.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.models.rope import Rope

# As an aux layer: the target's last state *after* its final norm, which EAGLE-1 reads.
FINAL_STATE = -1
DTYPES = ("auto", "float32", "bfloat16", "float16", "half")


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int  # by each token
    intermediate_size: int
    shared_size: int = 0  # of an MLP that every token runs too
    gates_shared: bool = False  # a sigmoid of the token weighs that MLP
    sigmoid: bool = False  # scores are sigmoids, not a softmax, and a bias steers the choice
    normalise: bool = True  # a token's weights sum to 1, before `scale`
    scale: float = 1.0
    groups: int = 1  # a token chooses only within its `chosen_groups` best groups
    chosen_groups: int = 1


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention (MLA): keys and values come from one short vector a token.

    The layer's `head_size` is then only the part of a query or key that is rotated.
    """

    rank: int  # of that vector, less its rotated key
    query_rank: int | None  # None: one projection makes the queries
    unrotated_size: int  # of a query or key
    value_size: int
    interleaved: bool  # RoPE pairs neighbours, not halves


@dataclass(frozen=True)
class RecurrentConfig:
    """A Gated DeltaNet in place of attention. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of its convolution


@dataclass(frozen=True)
class LayerConfig:
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # an RMS norm with no weight
    keys_as_values: bool = False  # one projection makes both
    shares_kv: bool = False  # it keeps no KV, and reads that of `TargetConfig.kv_source`
    score_scale: float | None = None  # of attention; None: head_size ** -0.5
    activation: str = "silu"
    norm_offset: float = 0.0  # added to each norm's weight
    experts: ExpertsConfig | None = None
    sandwich: bool = False  # a `SandwichLayer`, which alone can have the two below
    layer_input_size: int = 0  # of the embedding that the model makes for this layer alone
    output_scalar: bool = False  # a stored number scales the layer's output
    gates_output: bool = False  # each head's query comes with a gate for its result
    latent: LatentConfig | None = None
    recurrent: RecurrentConfig | None = None


@dataclass(frozen=True)
class TargetConfig:
    layers: tuple[LayerConfig, ...]
    vocab_size: int
    max_positions: int
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...] = ()
    dtype: str = "float32"  # of arithmetic and KV; each weight keeps its own
    embedding_scale: float | None = None
    logit_cap: float | None = None
    layer_input_vocab_size: int = 0  # the rows of the table of per-layer embeddings
    mtp_layers: int = 0  # MTP layers that its checkpoint may hold after the last
    suppressed_ids: tuple[int, ...] = ()  # tokens that are never sampled

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def overflows_float16(self) -> bool:
        """Whether activations outgrow float16. With sandwich norms, nothing keeps them small."""
        return any(layer.sandwich for layer in self.layers)

    @property
    def kv_layers(self) -> tuple[LayerConfig, ...]:
        """The layers that keep KV or a state, and so have a pool."""
        return tuple(layer for layer in self.layers if not layer.shares_kv)

    def kv_source(self, reader: LayerConfig) -> int | None:
        """Which of `kv_layers` a layer with no KV reads: the last that has the same window."""
        alike = (i for i, layer in enumerate(self.kv_layers) if layer.window == reader.window)
        return max(alike, default=None)


def arithmetic_dtype(dtype: str, config: TargetConfig, native: str | None = None) -> str:
    """The dtype of activations and KV. `native` overrides the default device's own dtype."""
    if (name := _checked("dtype", dtype)) != "auto":
        return name
    native = native or _native_dtype(jax.devices()[0])
    return "float32" if native == "float16" and config.overflows_float16 else native


def with_param_dtype(dtype: str, arithmetic: str, param_dtype: DTypeLike | None) -> tuple[str, str]:
    """Apply `param_dtype`: return the dtype of arithmetic, and the `dtype` option for weights."""
    given = getattr(param_dtype, "__name__", param_dtype)  # Flax users pass `jnp.float32`
    held = _checked("dtype", dtype) if given is None else _checked("param_dtype", str(given))
    if dtype != "auto" or arithmetic != "float16":
        return arithmetic, held
    # XLA would copy any other weights at every step; and in float16 their gradients underflow.
    return ("float16", "float16") if held in ("auto", "float16") else ("float32", held)


def weight_dtype(stored: np.dtype, dtype: str) -> np.dtype:
    """The dtype in which to hold a weight. "auto" rounds nothing."""
    if dtype != "auto":
        return jnp.dtype(dtype)
    # The CPU matmul reads only bfloat16 and float32, and JAX has no float64 by default.
    if stored == np.float64 or (stored == np.float16 and jax.default_backend() == "cpu"):
        return np.dtype(np.float32)
    return stored


def checked_cast(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Cast a checkpoint's tensor, and refuse it if it overflows float16."""
    with np.errstate(over="ignore"):
        result = np.asarray(values, dtype, order="C")
    if dtype == np.float16 != values.dtype and np.isinf(result).any():
        raise EaglejaxError(f"tensor {name!r} is too large for float16: use dtype 'float32'")
    return result


def saturating_cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Cast to `dtype`, clipping if that is float16. A drafter's inputs need not be exact."""
    limit = float(jnp.finfo(dtype).max)
    return (x.clip(-limit, limit) if dtype == jnp.float16 else x).astype(dtype)


def _checked(option: str, name: str) -> str:
    if name not in DTYPES:
        raise unknown_name(option, name, DTYPES)
    return "float16" if name == "half" else name


def _native_dtype(device: jax.Device) -> str:
    if device.platform != "gpu":
        return "bfloat16" if device.platform == "tpu" else "float32"
    # NVIDIA's bfloat16 came with compute capability 8.0. AMD reports a name, such as "gfx90a".
    major = str(device.compute_capability).partition(".")[0]
    return "float16" if major.isdigit() and int(major) < 8 else "bfloat16"
