"""Text and messages get the ids that Transformers would give them."""

import base64
import hashlib
import json
import subprocess
import sys

import pytest
import tokenizers

from eaglejax import EaglejaxError
from eaglejax.checkpoint.families import FAMILIES, MULTIMODAL
from eaglejax.tokenizer.files import tokenizer_eos_ids
from eaglejax.tokenizer.tokenizer import load_tokenizer
from eaglejax.train.data.conversations import ConversationGenerator

TEXTS = ["ab  12 é", " ab\n\n  1", "<s>ab</s> ab", "e\u0301"]
CLASSES = [
    *(None, "PreTrainedTokenizerFast", "LlamaTokenizerFast"),
    *("GPT2Tokenizer", "GemmaTokenizer", "Qwen2Tokenizer"),
]


def write_tokenizer(folder, family="llama", byte_level=True, **settings):
    """Its pipeline is unlike any class's own, so the choice of class shows in the ids."""
    split = tokenizers.pre_tokenizers
    letters = sorted(split.ByteLevel.alphabet()) if byte_level else "▁ab12é\n"
    space = "Ġ" if byte_level else "▁"
    merges = [("a", "b"), (space, space), ("1", "2"), (space, "ab")]
    pieces = ["<unk>", *letters, *map("".join, merges)]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, merges)
    pipeline = tokenizers.Tokenizer(model)
    pipeline.add_special_tokens(["<s>", "</s>"])
    last = split.ByteLevel(add_prefix_space=True) if byte_level else split.Metaspace()
    pipeline.pre_tokenizer = split.Sequence([split.Digits(True), last])
    pipeline.decoder = tokenizers.decoders.ByteLevel() if byte_level else None
    pipeline.enable_truncation(2)
    folder.mkdir(exist_ok=True)
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    stated = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    return folder


@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL])
def test_text_gets_autotokenizers_ids_whatever_class_the_files_name(tmp_path, family):
    from transformers import AutoTokenizer

    for index, (name, byte_level) in enumerate((n, b) for n in CLASSES for b in (True, False)):
        folder = write_tokenizer(tmp_path / str(index), family, byte_level, tokenizer_class=name)
        ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
        assert type(ours.backend) is type(theirs), (name, byte_level)
        assert list(map(ours.encode, TEXTS)) == theirs(TEXTS)["input_ids"], (name, byte_level)
        assert tokenizer_eos_ids(folder) == (theirs.eos_token_id,)


@pytest.mark.exhaustive
def test_no_tokenizer_imports_torch(tmp_path):
    code = (
        "import sys, pathlib; from eaglejax.tokenizer.tokenizer import load_tokenizer\n"
        "for folder in pathlib.Path(sys.argv[1]).iterdir(): load_tokenizer(folder).encode('a')\n"
        "assert 'torch' not in sys.modules"
    )
    for name in [*CLASSES, "Qwen3_5Tokenizer"]:
        write_tokenizer(tmp_path / str(name), byte_level=False, tokenizer_class=name)
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_an_older_folder_names_its_eos_in_the_map_of_special_tokens(tmp_path):
    from transformers import AutoTokenizer

    special = {"eos_token": {"content": "<s>"}}
    (write_tokenizer(tmp_path) / "special_tokens_map.json").write_text(json.dumps(special))
    assert tokenizer_eos_ids(tmp_path) == (AutoTokenizer.from_pretrained(tmp_path).eos_token_id,)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_5", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token": None},
        {"eos_token": "<new>"},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}},
    ],
    ids=["nothing", "no EOS", "a new EOS", "a class", "a class and code"],
)
def test_what_the_files_leave_unsaid_is_as_autotokenizer_has_it(tmp_path, family, settings):
    from transformers import AutoTokenizer

    (write_tokenizer(tmp_path, family) / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    assert type(load_tokenizer(tmp_path).backend) is type(theirs)
    assert tokenizer_eos_ids(tmp_path) == tuple({theirs.eos_token_id} - {None})


def test_a_corpus_made_with_the_class_that_the_files_name_still_opens(tmp_path):
    """Qwen3.5's files name Qwen2's class, from which stored corpora have their fingerprint."""
    from transformers import Qwen2Tokenizer

    settings = {"tokenizer_class": "Qwen2Tokenizer"}
    (write_tokenizer(tmp_path, "qwen3_5") / "tokenizer_config.json").write_text(
        json.dumps(settings)
    )
    stored = Qwen2Tokenizer.from_pretrained(tmp_path).backend_tokenizer.to_str()
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.pipeline.to_str() != stored
    digest = hashlib.sha256(json.dumps([stored, None, [1]]).encode()).hexdigest()[:16]
    assert ConversationGenerator(tokenizer, 64, [1]).digest == digest


def test_tekken_json_is_a_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab"]
    tekken = {
        "config": {"pattern": r" ?\w+|\W", "default_num_special_tokens": 5},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [
            {"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (write_tokenizer(tmp_path, "mistral") / "tokenizer.json").unlink()
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert list(map(ours.encode, TEXTS)) == theirs(TEXTS)["input_ids"]
    assert (ours.encode("ab ab"), tokenizer_eos_ids(tmp_path)) == ([1, 261, 262], (2,))


def test_a_tokenizer_that_needs_its_own_code_is_refused(tmp_path):
    code = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    write_tokenizer(tmp_path, tokenizer_class="OwnTokenizer", auto_map=code)
    with pytest.raises(EaglejaxError, match="never runs a model's code"):
        load_tokenizer(tmp_path)


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
STRINGS = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
ONLY_STRINGS = "{% for m in messages %}<{{ m.content if m.content is string }}>{% endfor %}"
ONLY_PARTS = "{% for m in messages %}<{% for p in m.content %}{{ p.text }}{% endfor %}>{% endfor %}"
EITHER = (
    "{% for m in messages %}<{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}>{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "text"),
    [(STRINGS, "<a\nb>"), (ONLY_STRINGS, "<a\nb>"), (EITHER, "<ab>"), (ONLY_PARTS, "<ab>")],
)
def test_parts_are_joined_by_newlines_unless_the_template_reads_them(tmp_path, template, text):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    assert tokenizer.render_chat([{"role": "user", "content": PARTS}]) == text
    assert tokenizer.render_chat([{"role": "user", "content": "a"}]) == "<a>"


def test_tools_and_their_calls_reach_the_template_as_vllm_hands_them_over(tmp_path):
    templates = [
        {"name": "default", "template": "no tools"},
        {"name": "tool_use", "template": "{{ [tools, messages] | tojson }}"},
    ]
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=templates))
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]

    def chat(nothing, arguments, no_arguments, result, **more):
        calls = [{"function": {"name": "add", "arguments": a}} for a in (arguments, no_arguments)]
        return [
            {"role": "assistant", "content": nothing, "tool_calls": calls},
            {"role": "tool", "content": result, "tool_call_id": "1"},
            {"role": "assistant", "content": "3", **more},
        ]

    messages = chat(None, '{"x": 1}', "", PARTS, tool_calls=[], name=None)
    before = json.dumps(messages)
    seen = json.loads(tokenizer.render_chat(messages, tools))
    assert seen == [tools, chat("", {"x": 1}, {}, "a\nb")]
    assert json.dumps(messages) == before
    assert tokenizer.render_chat(messages) == "no tools"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, "not a part of type 'image_url'"),
        ({"content": [{"type": "text"}]}, "must have a string"),
        ({"content": 3}, "must be text"),
        ({"tool_calls": [{"function": {"arguments": "{"}}]}, "not valid JSON"),
        ({"tool_calls": "add"}, "must be a list"),
    ],
)
def test_a_bad_message_is_named(tmp_path, message, cause):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=STRINGS))
    with pytest.raises(EaglejaxError, match=f"message 0: .*{cause}"):
        tokenizer.render_chat([{"role": "user", **message}])
