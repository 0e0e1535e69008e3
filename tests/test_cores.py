import os

import pytest

from eaglejax.utils import system


@pytest.mark.parametrize(
    ("quota", "expected"),
    [
        (None, 8),
        ("max 100000\n", 8),
        ("250000 100000\n", 3),
        ("5000 100000\n", 1),
        ("6400000 100000\n", 8),
    ],
)
def test_usable_cores_respect_the_affinity_and_the_quota(monkeypatch, tmp_path, quota, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(system, "CONTAINER_QUOTA", tmp_path / "cpu.max")
    if quota:
        system.CONTAINER_QUOTA.write_text(quota)
    assert (system.allowed_cores(), system.usable_cores()) == (8, expected)
