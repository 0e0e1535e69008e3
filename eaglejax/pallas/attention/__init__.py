"""Paged tree attention kernels for TPUs and GPUs. Call them through `paged_attention`."""

from eaglejax.ops.attention import paged_attention

__all__ = ["paged_attention"]
