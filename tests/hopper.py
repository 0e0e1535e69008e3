"""Loading as for an H100, on any machine. Packed weights then multiply by their XLA fallback."""

from contextlib import contextmanager

import jax
import pytest

from eaglejax.decode.weight_format import Device
from eaglejax.ops import dispatch
from eaglejax.ops.matmul import streaming
from eaglejax.ops.matmul.streaming_weight import is_streaming


@contextmanager
def pretend_hopper(memory=80 * 2**30, pads_freely=True, in_use=0):
    """Tiny matrices are mostly padding, and so are packed only with `pads_freely`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Device, "of", lambda device: Device("cuda", memory, in_use))
        if jax.default_backend() == "cpu":
            patch.setattr(dispatch, "gpu_card", lambda: ("NVIDIA H100", 9.0))
            patch.setattr(streaming, "missing_kernel_reason", lambda: None)
        for name in ("MOST_GROWTH_12_BITS", "MOST_GROWTH") if pads_freely else ():
            patch.setattr(f"eaglejax.decode.weight_format.{name}", float("inf"))
        yield


def packed_weights(model):
    return [weight for weight in jax.tree.leaves(model, is_streaming) if is_streaming(weight)]


def packed_codes(model):
    return {weight.packed.format.codes for weight in packed_weights(model)}
