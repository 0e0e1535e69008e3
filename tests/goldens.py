"""The golden cases: tiny trained pairs, with drafts computed by their upstream implementations."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jax
import tokenizers

import eaglejax

GOLDEN = Path(__file__).parent / "golden"
CASES = [
    "eagle3-original",
    "eagle3-narrow",
    "eagle1-bias",
    "eagle3-speculators",
    "eagle3-specforge",
]
PARALLEL_CASES = [
    "dflash-original",
    "dflash-speculators",
    "dflash2-original",
    "dspark-deepspec",
    "peagle-speculators",
]

# One token a byte, for the 96 tokens of the golden targets. The last bytes spell é and €.
BYTES = [*range(32, 122), 10, 0xC3, 0xA9, 0xE2, 0x82, 0xAC]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}a{{ mark | default(':') }}{% endif %}"
)


@dataclass(frozen=True)
class Case:
    folder: Path
    target_folder: Path
    target: object
    head: object
    prompts: list
    depth: int


@cache
def golden(name="eagle3-original"):
    folder = GOLDEN / name
    expected = json.loads((folder / "expected.json").read_text())
    target_folder = (folder / expected["target"]).resolve()
    target = eaglejax.load_target(target_folder, "float32")
    head = eaglejax.load_head(folder / "head", target)
    return Case(
        folder, target_folder, target, head, expected["prompts"], expected["num_speculative_tokens"]
    )


def ids_of(text):
    return [BYTES.index(byte) for byte in text.encode()]


def text_of(token_ids):
    return bytes(BYTES[token] for token in token_ids).decode(errors="replace")


def write_chat_model(folder, **generation_config):
    """The target of `eagle3-original`, given a tokenizer and a chat template."""
    shutil.copytree(GOLDEN / "targets/llama3", folder, copy_function=shutil.copyfile)
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = spell.pre_tokenize_str(text_of(range(len(BYTES))))[0][0]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


def overflowing_at(token, target):
    """The same target, but for a token whose states are not finite."""
    broken = jax.tree.map(lambda weight: weight, target)
    table = target.embed_tokens.weight[...]
    broken.embed_tokens.weight.set_value(table.at[token].set(float("inf")))
    return broken
