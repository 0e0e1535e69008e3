import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import eaglejax
from tests.models.folders import VOCAB, llama, write_folder
from tests.tiny import tiny_head

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
# To a browser these words are markup, and to Matplotlib broken mathematics.
WORDS = ["unknown", "end", "user", "assistant", *(rf"<b>$\w{i}$" for i in range(4, VOCAB))]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a random chat model that never ends its text."""
    config, tensors = llama(layers=1)
    folder = write_folder(
        tmp_path_factory.mktemp("model"),
        config | {"eos_token_id": None, "max_position_embeddings": 512},
        tensors,
    )
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="session")
def head(model, tmp_path_factory):
    """The folder of an untrained head for it."""
    folder = tmp_path_factory.mktemp("head")
    eaglejax.save(tiny_head(eaglejax.load_target(model), aux_layers=(0, 1)), folder)
    return folder
