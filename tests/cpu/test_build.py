import logging
import os
import shutil
import subprocess
import sys
import textwrap

import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.cpu import build, native
from eaglejax.ops.matmul import project


@pytest.fixture
def source(tmp_path, monkeypatch):
    """An empty cache, and a stand-in for the kernels that compiles at once."""
    if not shutil.which("c++"):
        pytest.skip("no C++ compiler")
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path / "source")
    build.SOURCES.mkdir()
    source = build.SOURCES / "handlers.cc"
    source.write_text('extern "C" [[gnu::visibility("default")]] int answer() { return 42; }')
    return source


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def unloaded():
    native._register.cache_clear()
    yield
    native._register.cache_clear()


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr


def test_builds_once_into_a_private_folder(source, cache, monkeypatch):
    assert build.load_library().answer() == 42
    assert cache.stat().st_mode & 0o777 == 0o700
    monkeypatch.delattr(build, "_compile")
    assert build.load_library().answer() == 42


def test_a_changed_source_is_rebuilt(source):
    build.load_library()
    source.write_text(source.read_text().replace("42", "43"))
    assert build.load_library().answer() == 43


def test_a_damaged_library_is_rebuilt(source, cache):
    build.load_library()
    (library,) = cache.iterdir()
    intact = library.read_bytes()
    library.unlink()  # not truncated in place: this process has it mapped
    library.write_bytes(intact[:1000])
    assert build.load_library().answer() == 42
    assert [path.stat().st_size for path in cache.iterdir()] == [len(intact)]


def test_an_unwritable_cache_is_done_without(source, cache):
    cache.parent.write_text("a file, where a folder should be")
    assert build.load_library().answer() == 42


def test_a_cache_that_others_can_write_to_is_not_used(source, cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    assert build.load_library().answer() == 42
    assert not any(cache.iterdir())


def test_a_failed_build_names_its_cause(source):
    source.write_text('#error "an unsuited CPU"')
    with pytest.raises(build.BuildError, match="an unsuited CPU"):
        build.load_library()


@pytest.mark.usefixtures("unloaded")
def test_with_no_compiler_one_line_says_so_and_xla_runs(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with caplog.at_level(logging.WARNING, native.__name__):
        for rows in (1, 3):  # at a depth that no other test has traced
            (y,) = project(jnp.ones((rows, 41)), jnp.ones((5, 41), jnp.bfloat16))
            np.testing.assert_array_equal(y, np.full((rows, 5), 41))
        assert not native.available()
    (message,) = caplog.messages
    assert "no C++ compiler" in message
    assert "\n" not in message


def test_the_thread_count_can_be_lowered(monkeypatch):
    monkeypatch.setenv("EAGLEJAX_CPU_THREADS", "1")
    assert native.thread_count() == 1


def test_importing_builds_nothing_and_starts_no_back_end(tmp_path):
    code = "import eaglejax.cpu.attention, eaglejax.cpu.matmul"
    run_python(code, EAGLEJAX_CACHE_DIR=str(tmp_path), JAX_PLATFORMS="absent")
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("kernels")
def test_a_process_can_fork_and_exit_while_the_workers_run():
    run_python("""
        import os
        import jax.numpy as jnp
        from eaglejax.models.product import project

        x, w = jnp.ones((4, 576)), jnp.ones((1536, 576))
        project(x, w)[0].block_until_ready()
        if os.fork() == 0:
            os._exit(0)
        assert os.wait()[1] == 0
        assert project(x, w)[0][0, 0] == 576
    """)
