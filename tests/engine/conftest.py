import pytest

from eaglejax.compile.cache import CompileCache


@pytest.fixture(autouse=True, scope="module")
def programs_in_memory():
    """These tests make hundreds of engines, each of which would load its programs from disk."""
    loaded, load = {}, CompileCache._load

    def load_once(cache, region, key):
        name = region, *key.items()
        loaded[name] = loaded.get(name) or load(cache, region, key)
        return loaded[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompileCache, "_load", load_once)
        yield
