import pytest

from eaglejax.cli.main import run
from tests.goldens import write_chat_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def command(capsys):
    """Runs `eaglejax` with these arguments: its exit status, output and errors."""

    def command(*arguments):
        capsys.readouterr()
        return run([str(argument) for argument in arguments]), *capsys.readouterr()

    return command
