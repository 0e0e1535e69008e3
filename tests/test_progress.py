"""A cold start where there is no terminal: in a notebook, or a log."""

import logging
import threading

import pytest

from eaglejax import progress


@pytest.fixture(autouse=True)
def logging_as_it_starts(caplog, monkeypatch):
    """The commands' tests configure it. `caplog` puts levels back."""
    caplog.set_level(logging.WARNING)
    caplog.set_level(logging.NOTSET, "eaglejax")
    monkeypatch.setattr(logging.getLogger("eaglejax"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("eaglejax"), "handlers", [])


def test_lines_come_at_once_and_while_the_work_lasts(capsys, monkeypatch):
    monkeypatch.setattr(progress, "REMINDER_SECONDS", 0.01)
    reminded = threading.Event()
    with progress.reported("loading it", state=lambda: (reminded.set(), ": half")[1]):
        assert reminded.wait(60)
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert first == "eaglejax: loading it"
    assert second.startswith("eaglejax: still loading it after ")
    assert second.endswith(" s: half")


@pytest.mark.parametrize(
    ("logger", "level", "logged"),
    [(None, logging.INFO, ["loading it"]), ("eaglejax", logging.WARNING, [])],
)
def test_whoever_sets_up_logging_decides(capsys, caplog, logger, level, logged):
    caplog.set_level(level, logger)
    with progress.reported("loading it"):
        pass
    assert (caplog.messages, capsys.readouterr().err) == (logged, "")


def test_asking_for_more_logging_with_no_handler_hides_nothing(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "eaglejax")
    monkeypatch.setattr(logging.getLogger("eaglejax"), "propagate", False)
    with progress.reported("loading it"):
        pass
    assert capsys.readouterr().err == "eaglejax: loading it\n"


def working_stream():
    for word in ("one", "two"):
        with progress.reported(f"compiling {word}"):
            pass
        yield word


def test_a_stream_reports_work_before_its_first_item_but_not_after(capsys):
    assert list(progress.muted_once_started(working_stream())) == ["one", "two"]
    assert capsys.readouterr().err == "eaglejax: compiling one\n"
    assert not progress.is_muted()


def test_a_stream_that_is_left_unfinished_does_not_silence_other_work(capsys):
    stream = progress.muted_once_started(working_stream())
    assert [next(stream), next(stream)] == ["one", "two"]
    with progress.reported("loading it"):
        pass
    assert capsys.readouterr().err.endswith("eaglejax: loading it\n")
