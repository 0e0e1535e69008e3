"""Tiny random models, built in memory."""

from dataclasses import replace
from functools import cache

from flax import nnx

from eaglejax.draft.eagle.model import EagleHead, HeadConfig
from eaglejax.draft.mtp.model import MtpConfig, MtpHead
from eaglejax.models.config import LatentConfig, LayerConfig, RecurrentConfig, TargetConfig
from eaglejax.models.rope import Rope
from eaglejax.models.target import Target


def tiny_layer(width=32, window=None):
    return LayerConfig(width, 48, 4, 2, 8, 1e-6, Rope(), window)


RECURRENT = replace(tiny_layer(), recurrent=RecurrentConfig(2, 4, 8, 6, taps=4))
LATENT = replace(tiny_layer(), latent=LatentConfig(16, 12, 6, 10, interleaved=True))


@cache
def tiny_pair(*layers, vocab=96):
    """A target of these layers, and an MTP layer like its last."""
    target = Target(TargetConfig(layers, vocab, 256, tied_embeddings=False), nnx.Rngs(0))
    return target, MtpHead(MtpConfig(layers[-1:], vocab), nnx.Rngs(1))


def tiny_target(seed=0, vocab=32, layers=2, window=None, **config):
    config = {"max_positions": 256, "tied_embeddings": False} | config
    return Target(
        TargetConfig((tiny_layer(window=window),) * layers, vocab, **config), nnx.Rngs(seed)
    )


def windowed_target(windows, vocab=32, max_positions=4096):
    layers = tuple(tiny_layer(window=window) for window in windows)
    return Target(TargetConfig(layers, vocab, max_positions, tied_embeddings=False), nnx.Rngs(0))


def tiny_head(target, seed=1, width=32, **config):
    """Untrained, so it is right only by chance."""
    defaults = {
        "method": "eagle3",
        "layers": (tiny_layer(width),),
        "aux_layers": (0, 1, 2),
        "target_hidden_size": target.config.hidden_size,
        "vocab_size": target.config.vocab_size,
        "draft_vocab_size": target.config.vocab_size,
        "own_embedding": width != target.config.hidden_size,
        "dtype": target.config.dtype,
    }
    return EagleHead(HeadConfig(**defaults | config), nnx.Rngs(seed))
