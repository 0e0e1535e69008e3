"""Run the tests whose outcome depends on the device."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import jax
import pytest

from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes

# On a device, `auto` is its kernel. The others would only be interpreted.
CHECKS = {
    "tests/pallas/test_attention.py": "Attention against NumPy, latent too, in each dtype",
    "tests/pallas/test_fp8_pools.py": "Attention on an FP8 cache against NumPy",
    "tests/pallas/test_writes.py": "Norms, RoPE and the KV write against NumPy",
    "tests/pallas/test_streaming.py": "The streaming matmul and the fused norm against NumPy",
    "tests/pallas/test_quantised.py": "The quantised matmul against NumPy",
    "tests/pallas/test_quantised_tpu.py": "A TPU's quantised matmul and experts against NumPy",
    "tests/pallas/test_experts_mosaic.py": "Hopper's routing and experts against NumPy",
    "tests/pallas/test_latent_forms.py": "Latent attention's expanded form against NumPy",
    "tests/kvcache/test_recurrence.py": "Recurrent layers against NumPy",
    "tests/pallas/test_experts.py": "The experts' kernel against NumPy",
    "tests/decode/test_golden.py": "Drafts and acceptance against upstream's",
    "tests/decode/test_generate.py": "Speculative tokens against plain ones, in float32",
}
ON_A_DEVICE = (
    "auto or mosaic or xla and oracle or narrow or dspark or every_seed or agrees_with_numpy"
    " or test_streaming or test_recurrence and batched or experts_agree"
)
ON_A_GPU = " or its_own_form or HoppersKernels"
IN_REHEARSAL = "auto and nan or narrow or batched and share_steps or its_own_form or experts_agree"


class Tally:
    """A pytest plugin that counts the outcomes in each test file."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.location[0]][report.outcome] += 1


def measure(sizes: Sizes) -> Iterator[Row]:
    on_device = ON_A_DEVICE + (ON_A_GPU if jax.default_backend() == "gpu" else "")
    tally, chosen = Tally(), IN_REHEARSAL if sizes.is_rehearsal else on_device
    status = pytest.main(["-q", *CHECKS, "-k", chosen, "-m", ""], plugins=[tally])  # exhaustive too
    for file, counts in tally.outcomes.items():
        outcomes = {name.title(): counts[name] for name in ("passed", "failed", "skipped")}
        yield {"Tests of": CHECKS[file], **outcomes}
    if status != pytest.ExitCode.OK:
        raise SystemExit(status)
