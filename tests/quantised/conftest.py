import pytest

import eaglejax
from tests.goldens import golden
from tests.quantised.int8 import write_dequantised


@pytest.fixture(scope="session")
def int8():
    return eaglejax.load_target(golden().target_folder, "float32", quantization="int8")


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """An ordinary target with the values that `int8` should stand for."""
    folder = tmp_path_factory.mktemp("twin") / "model"
    return eaglejax.load_target(write_dequantised(golden().target_folder, folder), "float32")
