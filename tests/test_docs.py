"""The docs name every setting and command, and their links lead somewhere."""

import ast
import inspect
import re
from dataclasses import fields

import pytest

import eaglejax
from eaglejax.cli.flags import ModelFlags
from eaglejax.config import SpeculativeConfig
from eaglejax.presets import preset_names
from tests.manual import PAGES, ROOT, anchor

PACKAGE = ROOT / "eaglejax"


def test_every_setting_is_documented_and_every_llm_argument_is_a_flag():
    arguments = list(inspect.signature(eaglejax.LLM).parameters)
    assert {field.name for field in fields(ModelFlags)} == {*arguments, "config"}
    keys = [field.name for field in fields(SpeculativeConfig) + fields(eaglejax.SamplingParams)]
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in arguments + keys + preset_names() if f"`{name}`" not in page] == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [anchor(heading) for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    page = ROOT / page
    for file, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / file if file else page
        assert path.exists()
        assert not section or section in anchors(path)


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_a_page_names_exist(page):
    names = re.findall(r"[` ](\w+/[\w/]+\.py)\b", (ROOT / page).read_text())
    missing = [name for name in names if not any((top / name).exists() for top in (ROOT, PACKAGE))]
    assert missing == []


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    trees = [ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    strings = "\n".join(str(node.value) for node in nodes)
    page = (ROOT / "docs/troubleshooting.md").read_text()
    messages = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    parts = [part.strip() for message in messages for part in message.split("...")]
    assert len(messages) > 20
    assert [part for part in parts if part not in strings] == []
