"""Edited copies of SmolLM2's folder."""

import json
from functools import cache

from eaglejax.checkpoint.hub import model_folder
from eaglejax.presets import DEFAULT_MODEL

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER, TEXT = [504, 3575, 282, 4649, 314, 7042, 30, 2], "The capital of France is Paris."
HI = [{"role": "user", "content": "Hi"}]
HI_IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]

# Settings; then the text, and how many tokens there are. vLLM's matching gave these.
STOPS = [
    ({"stop": ["is", "of"]}, "The capital ", 3),
    ({"stop": ["of", "is"]}, "The capital ", 3),
    ({"stop": ["capital of France", "of"]}, "The capital ", 3),
    ({"stop": ["of France", "ran"]}, "The capital of F", 4),
    ({"stop": ["ran"]}, "The capital of F", 4),
    ({"stop": ["\nThe"]}, TEXT, 8),
    ({"stop": ["of"], "min_tokens": 3}, TEXT, 8),
    ({"stop": ["Paris.!"]}, TEXT, 8),
]
# The EOS of generation_config.json (None: no such file), of config.json and of the tokenizer.
EOS_FILES = [(None, 2, "<|im_end|>"), ([0, 2], 0, "<|endoftext|>"), (0, 0, "<|im_end|>")]


@cache
def smol_folder():
    return model_folder(DEFAULT_MODEL)


def linked(folder):
    folder.mkdir(exist_ok=True)
    for file in smol_folder().iterdir():
        (folder / file.name).symlink_to(file)
    return folder


def edit(path, **changes):
    """Returns what the file held. A link is replaced, so that the Hub's cache stays as it is."""
    before = json.loads(path.read_text())
    path.unlink()
    path.write_text(json.dumps({k: v for k, v in (before | changes).items() if v is not None}))
    return before


def with_eos(folder, generation, config, token):
    edit(linked(folder) / "config.json", eos_token_id=config)
    edit(folder / "tokenizer_config.json", eos_token=token)
    edit(folder / "special_tokens_map.json", eos_token=token)
    edit(folder / "generation_config.json", eos_token_id=generation)
    if generation is None:
        (folder / "generation_config.json").unlink()
    return folder


def with_bos(folder):
    """It puts id 1 first, as Llama's and Gemma's tokenizers do, and its template is a file."""
    bos = "<|im_start|>"
    single = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": single, "pair": single}
    processor["special_tokens"] = {bos: {"id": bos, "ids": [1], "tokens": [bos]}}
    edit(linked(folder) / "tokenizer.json", post_processor=processor)
    template = edit(folder / "tokenizer_config.json", chat_template=None)["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    return folder
