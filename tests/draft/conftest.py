from functools import cache

import pytest


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """`reference(name)` is one of `mtp_references.CASES`, written once."""
    from tests.draft.mtp_references import CASES  # skips where there is no torch

    @cache
    def written(name):
        family, variant = CASES[name]
        return family.write(tmp_path_factory.mktemp(name), variant)

    return written
