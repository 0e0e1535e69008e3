"""The default batch and step grow with an accelerator's memory, where that costs little."""

from functools import cache, partial

import pytest
from flax import nnx

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.setup import ACCELERATOR, CPU
from eaglejax.decode.state import Models
from eaglejax.draft.base import Drafter
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.memory import Hardware, fit_capacity
from eaglejax.measure.devices import accelerator
from eaglejax.measure.shapes import abstract_models
from tests.engine.test_weight_format import on_hopper
from tests.tiny import tiny_target

H100 = accelerator("h100").memory


@cache
def llama_8b():
    return abstract_models("llama-3.1-8b", None, "bfloat16").models


def fit(memory, in_use=0, trees=(PLAIN,), **stated):
    hardware = Hardware(ACCELERATOR, [(memory, in_use)])
    args = EngineArgs(**{"max_model_len": 8192} | stated)
    return fit_capacity(args, llama_8b(), trees, hardware=hardware)


def sizes(capacity):
    return capacity.sequences, capacity.step_tokens


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        (24 * 2**30, (128, 2048)),
        (40 * 2**30, (256, 4096)),
        (H100, (512, 8192)),
        (2**38, (512, 8192)),
    ],
)
def test_they_grow_with_memory(memory, expected):
    assert sizes(fit(memory)) == expected


def test_an_h100_holds_512_short_requests_beside_both_copies_of_qwen3_8b():
    loaded = on_hopper("qwen3-8b", H100)
    hardware, trees = Hardware(ACCELERATOR, [(H100, 0)]), loaded.trees_for(ACCELERATOR)
    capacity = fit_capacity(EngineArgs(), loaded.models, trees, hardware=hardware)
    assert loaded.packing.keeps_stored
    assert sizes(capacity) == (512, 8192)
    assert capacity.holds(512, 256)


def test_a_cpu_keeps_its_own_however_much_memory_it_has():
    models = Models(nnx.eval_shape(tiny_target), Drafter())
    hardware = Hardware(CPU, [(2**40, 0)])
    assert sizes(fit_capacity(EngineArgs(), models, [PLAIN], hardware=hardware)) == (32, 256)


def test_a_stated_size_is_kept():
    assert sizes(fit(H100, max_num_seqs=8)) == (8, 8192)
    assert sizes(fit(H100, max_num_batched_tokens=1024)) == (512, 1024)


def test_they_stay_small_where_temporaries_would_take_much_of_the_pool():
    assert sizes(fit(H100, gpu_memory_utilization=0.4)) == (256, 4096)
    assert sizes(fit(H100, gpu_memory_utilization=0.3)) == (128, 2048)
    assert sizes(fit(H100, in_use=50 * 2**30)) == (128, 2048)
    assert sizes(fit(H100, trees=[TreeShape(8, 4, 64)])) == (128, 2 * 128 * 64)


def test_a_request_or_a_stated_pool_that_fitted_still_fits():
    usual = fit(H100, gpu_memory_utilization=0.6, max_num_seqs=128, max_num_batched_tokens=2048)
    assert fit(H100, gpu_memory_utilization=0.6).pages < usual.pages
    assert fit(H100, gpu_memory_utilization=0.6, num_blocks=usual.pages).pages == usual.pages
    tight = partial(fit, H100, gpu_memory_utilization=0.58, max_model_len=None)
    assert tight().longest == tight(max_num_seqs=128, max_num_batched_tokens=2048).longest


def test_pages_do_not_grow_with_them():
    """Or each short request would waste most of a page."""
    assert (
        fit(H100, max_model_len=40960).page_size == fit(2**35, max_model_len=40960).page_size == 64
    )
