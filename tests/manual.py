"""Running the Python examples in the docs, with tiny models in place of the real ones."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]


def examples(page):
    return re.findall(
        r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )


def run_example(code, stand_ins, **given):
    """The names that `code` leaves, once each key of `stand_ins` is replaced by its value."""
    for real, tiny in stand_ins.items():
        code = code.replace(real, str(tiny))
    exec(code, given)
    return given


def run_page(page, stand_ins, **given):
    return run_example("\n".join(examples(page)), stand_ins, **given)
