"""A record's ids are those that transformers gives, with a tokenizer that adds a first token."""

import json
import shutil

import pytest
import tokenizers
import transformers

from eaglejax import EaglejaxError
from eaglejax.cli.prompt_files import Record
from eaglejax.engine.loading import LoadedModels
from eaglejax.tokenizer.tokenizer import load_tokenizer

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "f"}]


@pytest.fixture(scope="module")
def both(chat_model, tmp_path_factory):
    """Our loaded models, and transformers' tokenizer."""
    folder = shutil.copytree(chat_model, tmp_path_factory.mktemp("first") / "model")
    pipeline = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    first = [("u", pipeline.token_to_id("u"))]
    pipeline.post_processor = tokenizers.processors.TemplateProcessing("u $A", None, first)
    pipeline.save(str(folder / "tokenizer.json"))
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    extras = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{{ mood }}"
    (folder / "chat_template.jinja").write_text(template + extras)
    (folder / "tokenizer_config.json").write_text("{}")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return LoadedModels(None, tokenizer=load_tokenizer(folder)), theirs


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ({"prompt": "Hi", "messages": None, "tools": None}, {}),
        ({"turns": ["Hi", "Ho"]}, {}),
        ({"prompt": HI}, {}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, {}),
        ({"messages": HI, "tools": TOOLS}, {"tools": TOOLS}),
        ({"prompt": "Hi", "chat_template_kwargs": {"mood": "calm"}}, {"mood": "calm"}),
    ],
)
def test_a_chat_gets_the_templates_ids(both, values, options):
    loaded, theirs = both
    expected = theirs.apply_chat_template(HI, add_generation_prompt=True, **options)["input_ids"]
    assert Record(values).prompt(loaded).token_ids == expected


def test_raw_text_gets_the_first_token_and_keeps_its_salt(both):
    loaded, theirs = both
    prompt = Record({"prompt": "Hi", "cache_salt": "mine"}).prompt(loaded, raw=True)
    assert (prompt.token_ids, prompt.cache_salt) == (theirs("Hi")["input_ids"], "mine")
    assert len(prompt.token_ids) == 3
    with pytest.raises(EaglejaxError, match="line 2: 'tools' needs"):
        Record({"prompt": "Hi", "tools": TOOLS}, "line 2").prompt(loaded, raw=True)
