"""How the engine sizes its pools for models with sliding windows. Nothing is allocated."""

from functools import partial

import pytest
from flax import nnx

from eaglejax import EaglejaxError
from eaglejax.config import PLAIN
from eaglejax.decode.setup import ACCELERATOR, CPU
from eaglejax.decode.state import Models
from eaglejax.draft.base import Drafter
from eaglejax.engine import memory as fitting
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.models.sharding import bytes_on_each_device
from tests.tiny import windowed_target

WINDOW, TOKEN_BYTES = 1024, 128  # of one layer
HYBRID, SLIDING = (*[WINDOW] * 5, None), (WINDOW,) * 6
SCARCE, AMPLE = 2**26, 2**32


def fit(windows, memory, max_model_len=16 * WINDOW, defaults=ACCELERATOR, **stated):
    """The capacity, and the bytes of its pools."""
    target = nnx.eval_shape(partial(windowed_target, windows, max_positions=2**17))
    models, hardware = Models(target, Drafter()), Hardware(defaults, [(memory, 0)])
    args = EngineArgs(max_model_len=max_model_len, **stated)
    capacity = fit_capacity(args, models, [PLAIN], hardware=hardware)
    return capacity, bytes_on_each_device(models.abstract_cache(capacity.sizes))


@pytest.mark.parametrize("memory", [SCARCE, AMPLE])
def test_five_sliding_layers_to_one_full_take_under_30_percent_for_each_token(memory):
    capacity, pool_bytes = fit(HYBRID, memory)
    assert capacity.holds(capacity.pool_tokens // (17 * WINDOW), 16 * WINDOW)
    assert pool_bytes < 0.3 * 6 * TOKEN_BYTES * capacity.pool_tokens


@pytest.mark.parametrize("windows", [HYBRID, SLIDING, (WINDOW, 64, None)])
def test_all_tables_together_fill_the_budget_that_full_layers_would(windows):
    _, budget = fit((None,) * 6, SCARCE)
    assert fit(windows, SCARCE)[1] == pytest.approx(budget, rel=0.01)


def test_with_no_full_layer_num_blocks_still_counts_all_text_but_takes_no_memory():
    small, large = (fit(SLIDING, AMPLE, num_blocks=n, max_num_seqs=2) for n in (10**3, 10**9))
    assert (small[0].pool_tokens, large[0].pool_tokens) == (16 * 10**3, 16 * 10**9)
    assert small[0].sliding == large[0].sliding


def test_a_stated_num_blocks_serves_short_sequences_as_it_would_with_no_window():
    capacity, _ = fit(HYBRID, AMPLE, num_blocks=2000)
    assert capacity.holds(125, 256)
    assert not fit(HYBRID, SCARCE, num_blocks=13_000)[0].holds(125, WINDOW)
    with pytest.raises(EaglejaxError, match="KV pages do not fit"):
        fit(HYBRID, SCARCE, num_blocks=20_000)


def test_a_window_as_long_as_the_context_needs_no_table_of_its_own():
    assert fit(HYBRID, SCARCE, max_model_len=WINDOW)[0].sliding == ()


def test_a_cpus_modest_pools_still_hold_4096_tokens_of_short_sequences(monkeypatch):
    monkeypatch.setattr(fitting, "CPU_POOL_BYTES", 1)
    assert fit(HYBRID, AMPLE, None, CPU)[0].holds(16, 256)


def test_pages_grow_with_the_table_but_stay_within_what_a_tpu_can_copy():
    sizes = [fit(HYBRID, 2**40, 2**17, max_num_seqs=n)[0].page_size for n in (8, 128, 2**16)]
    assert sizes == [16, 128, 2**21 // TOKEN_BYTES]
