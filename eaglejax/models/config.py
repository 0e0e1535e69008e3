"""The shape of a model. Everything here is hashable, and static under `jax.jit`."""

from dataclasses import dataclass

from eaglejax.models.rope import Rope

# As an aux layer: the target's last state *after* its final norm, which EAGLE-1 reads.
FINAL_STATE = -1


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
    """Attention whose keys and values are all made from one short row for each token.

    The layer's `head_size` is then only the part of a query or key that is rotated.
    """

    rank: int  # of that row, less its rotated key
    query_rank: int | None  # None: one projection makes the queries
    unrotated_size: int  # of a query or key
    value_size: int
    interleaved: bool  # RoPE turns neighbours, not halves


@dataclass(frozen=True)
class RecurrentConfig:
    """A Gated DeltaNet in place of attention. A key head serves neighbouring value heads."""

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
    value_norm: bool = False  # one with no weight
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
    mtp_layers: int = 0  # drafting layers that its checkpoint may hold after the last
    suppressed_ids: tuple[int, ...] = ()  # tokens that are never sampled

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def overflows_float16(self) -> bool:
        """Where a norm follows each branch, as in Gemma, nothing keeps the branches small."""
        return any(layer.sandwich for layer in self.layers)

    @property
    def kv_layers(self) -> tuple[LayerConfig, ...]:
        """Those that keep KV or a state, and so have a pool."""
        return tuple(layer for layer in self.layers if not layer.shares_kv)

    def kv_source(self, reader: LayerConfig) -> int | None:
        """Which of `kv_layers` a layer with no KV reads: the last that has the same window."""
        alike = (i for i, layer in enumerate(self.kv_layers) if layer.window == reader.window)
        return max(alike, default=None)
