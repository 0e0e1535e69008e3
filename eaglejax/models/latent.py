"""Latent attention (MLA), in its absorbed form."""

from eaglejax.models.attention import Attention


class LatentAttention(Attention):
    pass
