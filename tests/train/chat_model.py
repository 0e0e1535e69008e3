"""A tiny random model with a tiny tokenizer, as a folder."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.models.folders import VOCAB, llama, write_folder

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
END = 1
CONTEXT = 96


def write_chat_model(folder, template=TEMPLATE):
    config, tensors = llama(layers=2)
    write_folder(
        folder, config | {"eos_token_id": END, "max_position_embeddings": CONTEXT}, tensors
    )
    words = ["<unknown>", "<end>", "<user>", "<assistant>", ".", "?"]
    words += [f"w{index}" for index in range(len(words), VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
