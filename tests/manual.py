"""Running the Python examples in the docs, with tiny models in place of the real ones."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def sections(page):
    """A page's text, split at its `##` headings. Keys are links: `page` or `page#anchor`."""
    opening, *rest = re.split(r"^## (.*)$", (ROOT / page).read_text(), flags=re.MULTILINE)
    links = [f"{page}#{anchor(heading)}" for heading in rest[::2]]
    return {page: opening, **dict(zip(links, rest[1::2], strict=True))}


def examples(link):
    """The Python examples in one section. A link with no anchor means the page's opening."""
    text = sections(link.partition("#")[0])[link]
    return re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def run_example(code, stand_ins, **given):
    """The names that `code` leaves, once each key of `stand_ins` is replaced by its value."""
    for real, tiny in stand_ins.items():
        code = code.replace(real, str(tiny))
    exec(code, given)
    return given


def run_section(link, stand_ins, **given):
    code = examples(link)
    assert code, f"{link} has no example"
    return run_example("\n".join(code), stand_ins, **given)
