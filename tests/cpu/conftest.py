import jax
import pytest

from eaglejax.cpu import native


@pytest.fixture
def kernels():
    if jax.default_backend() != "cpu" or not native.available():
        pytest.skip("the native CPU kernels do not run here")
