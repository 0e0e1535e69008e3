"""The record of what the real TPU compiler accepted. A stand-in compiles here."""

from pathlib import Path

import jax
import pytest

from eaglejax.pallas import tpu
from tests.tpu import fingerprint
from tests.tpu.fingerprint import CHANGED, NONE, SAME, record, status


@pytest.fixture
def records(tmp_path):
    (path := tmp_path / "accepted.json").write_text("[]")
    return path


def test_the_docs_say_what_the_record_does():
    if (sentence := status()) is None:
        pytest.skip("the record is from another version of JAX")
    docs = " ".join((Path(__file__).parents[2] / "docs/accelerators.md").read_text().split())
    assert [each for each in (NONE, SAME, CHANGED) if each in docs] == [sentence]


def test_a_record_holds_until_the_kernel_changes(records, monkeypatch):
    monkeypatch.setattr(fingerprint, "CHIPS", ("v5e",))
    record("abc123", records, compile_kernel=lambda chip: None)
    assert status(records) == SAME  # lowered from another line of this file, too
    with monkeypatch.context() as patch:
        patch.setattr(jax, "__version__", "0.0.1")
        assert status(records) is None
    monkeypatch.setattr(tpu, "MAX_BLOCK_SLOTS", 256)
    assert status(records) == CHANGED


def test_a_kernel_that_was_refused_is_not_recorded(records):
    with pytest.raises(ZeroDivisionError):
        record("abc123", records, compile_kernel=lambda chip: 1 / 0)
    assert status(records) == NONE
