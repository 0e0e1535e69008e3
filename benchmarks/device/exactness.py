"""Run the tests whose outcome depends on the device."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import pytest

from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes

# On a device, `auto` is its kernel. The others would only be interpreted.
CHECKS = {
    "tests/pallas/test_attention.py": "Attention against NumPy, in each dtype",
    "tests/pallas/test_quantised.py": "The quantised matmul against NumPy",
    "tests/pallas/test_experts.py": "The experts' kernel against NumPy",
    "tests/decode/test_golden.py": "Drafts and acceptance against upstream's",
    "tests/decode/test_generate.py": "Speculative tokens against plain ones, in float32",
}
ON_A_DEVICE = (
    "auto or mosaic or xla and oracle or narrow or dspark or every_seed or agrees_with_numpy"
)
IN_REHEARSAL = "auto and nan or narrow"


class Tally:
    """A pytest plugin that counts the outcomes in each test file."""

    def __init__(self) -> None:
        self.outcomes: dict[str, Counter[str]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.location[0]][report.outcome] += 1


def measure(sizes: Sizes) -> Iterator[Row]:
    tally, chosen = Tally(), IN_REHEARSAL if sizes.is_rehearsal else ON_A_DEVICE
    status = pytest.main(["-q", *CHECKS, "-k", chosen, "-m", ""], plugins=[tally])  # exhaustive too
    for file, counts in tally.outcomes.items():
        yield {"Tests of": CHECKS[file], "Passed": counts["passed"], "Failed": counts["failed"]}
    if status != pytest.ExitCode.OK:
        raise SystemExit(status)
