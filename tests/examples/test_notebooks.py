"""The notebooks, run from top to bottom on a tiny model."""

import html
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from tokenizers import Tokenizer
from traitlets.config import Config

import eaglejax
from eaglejax.presets import read_config
from tests import oracle

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
QUESTION, PROMPT, NEW_TOKENS = "unknown", [2, 0, 1, 3], 24


def execute(name, folder, checks="", **parameters):
    """All outputs. `parameters` override the cell with that tag, and `checks` is a last cell."""
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    for parameter, value in parameters.items():
        assert re.search(rf"\b{parameter}\b", cell.source)
        cell.source += f"\n{parameter} = {value!r}"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    config = Config(KernelManager={"transport": "ipc", "ip": str(folder / "kernel")})
    NotebookClient(notebook, config=config, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


@pytest.fixture(autouse=True)
def _kernel_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOKS.parent))


@pytest.fixture(scope="module")
def greedy_ids(model):
    params = eaglejax.SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    return oracle.decode(eaglejax.load_target(model), PROMPT, params)


@pytest.fixture(scope="module")
def greedy_text(model, greedy_ids):
    return Tokenizer.from_file(str(model / "tokenizer.json")).decode(greedy_ids)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_valid_and_has_no_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_uses_public_names_and_closes_each_engine(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert set(re.findall(r"\beaglejax\.(\w+)", code)) <= set(eaglejax.__all__)
    assert not re.search(r"from eaglejax\b|\._[a-z]", code)
    assert code.count("LLM(") == code.count("with eaglejax.LLM(") > 0


def test_the_tours_models_are_those_of_the_presets():
    text = (NOTEBOOKS / "speculative_decoding.ipynb").read_text()
    for weights in ("1.7B", "4B"):
        preset = read_config(f"qwen3-{weights}").arguments
        for name in (preset["model"], preset["speculative_config"]["model"]):
            assert name.replace(weights, "{weights}") in text


def test_the_tour_shows_the_text_a_tree_and_a_chart(model, head, greedy_ids, greedy_text, tmp_path):
    # With no tree stated, the engine goes by the clock, and may drop so poor a head altogether.
    tree = {"num_speculative_tokens": 6, "eagle_topk": 4, "num_draft_tokens": 16}
    checks = f"""
assert [token for each in rounds for token in each.emitted] == {greedy_ids[1:]}
for each in rounds[:-1]:
    assert [each.tokens[node] for node in each.path[1:]] == each.emitted[:-1]
assert len(best.tokens) == 16 and len(best.path) > 1
assert tree_of(16) == {tree}
green = "".join(text for text, drafted in pieces if drafted)
kept = [each.tokens[node] for each in rounds for node in each.path[1:]]
assert green.strip() == tokenizer.decode(kept)
"""
    outputs = execute(
        "speculative_decoding.ipynb", tmp_path, checks,
        MODEL=str(model), HEAD=str(head), TREE=tree,
        QUESTION=QUESTION, NEW_TOKENS=NEW_TOKENS, TREE_SIZES=[4],
    )  # fmt: skip
    (page,) = shown(outputs, "text/html")
    assert "<b>" in greedy_text
    assert html.unescape(re.sub("<.*?>", "", page)).strip() == greedy_text
    assert re.search("background[^>]*>[^<]", page)
    assert len(shown(outputs, "image/png")) == 2
    assert "1 of 1 trees gave plain decoding's text" in printed(outputs)


@pytest.mark.exhaustive
def test_a_head_is_trained_and_used(model, greedy_text, tmp_path):
    outputs = execute(
        "train_a_head.ipynb", tmp_path,
        MODEL=str(model), OUTPUT="a head", QUESTION=QUESTION, NEW_TOKENS=NEW_TOKENS,
        BUDGET="--corpus-tokens 2000 --train-steps 10 --max-length 32",
    )  # fmt: skip
    assert len(shown(outputs, "image/png")) == 1
    assert f"{greedy_text}\n\nThe same text as plain decoding: True" in printed(outputs)
    eaglejax.load_head(tmp_path / "a head", eaglejax.load_target(model))
