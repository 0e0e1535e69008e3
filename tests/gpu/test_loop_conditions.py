"""`tests/decode/test_loop_conditions.py`, through the compiler for an H100."""

import pytest

from eaglejax.decode.state import PROCESSED
from tests.decode.one_row import assert_all_need_kernels, chain_pair
from tests.short_presets import FAMILIES, MTP_PRESETS


@pytest.mark.parametrize("name", [*FAMILIES, *MTP_PRESETS, "qwen3-4b-dflash", "qwen3-4b-dspark"])
def test_every_loops_condition_needs_a_kernel(name, tmp_path, card):
    assert_all_need_kernels(chain_pair(name, tmp_path), logprobs_mode=PROCESSED, device=card)
