"""Progress bars for long work, on standard error."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(visible: bool = True) -> Progress:
    """It shows only on a terminal or in a notebook, and leaves nothing behind."""
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (visible and (console.is_terminal or console.is_jupyter)),
    )
