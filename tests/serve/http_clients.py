"""A tiny model that can write JSON, the templates that it may wear, and `openai` clients for it."""

import json
from contextlib import contextmanager

import openai
import psutil
import tokenizers

from eaglejax import SamplingParams
from tests import oracle
from tests.goldens import TEMPLATE, golden, write_chat_model
from tests.serve.servers import PATIENCE, Running

KEY = "secret-key"
CHARACTERS = [*map(chr, range(32, 126)), "\n", "~"]  # one a token
EOS = "^"
HI = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}

# How a family writes a call, with `%s` for the tool's name. `tests/replies` has the other families.
CALLS = {"qwen": '<tool_call>\n{"name": "%s", "arguments": {"n": 1}}\n</tool_call>'}
# As Qwen3's, where a thought is the default and the model opens it, and as R1's, which opens it.
MAY_THINK = "{% if enable_thinking is defined and enable_thinking is false %}"
MAY_THINK += "{{ '<think>\n\n</think>\n\n' }}{% endif %}"
MUST_THINK = "{{ '<think>\n' }}"


def template(call="", cue=""):
    """The golden one, with tool calls written as `call`, and with `cue` before an answer."""
    before, _, after = call.partition("%s")
    return (
        "{% for m in messages %}{{ m.role[0] }}:"
        + ("{{ (m.content or '').split('</think>')[-1] }}" if cue else "{{ m.content }}")
        + "{% for c in m.tool_calls or [] %}"
        + f"{{{{ {before!r} }}}}{{{{ c.function.name }}}}{{{{ {after!r} }}}}"
        + "{% endfor %}{{ '\n' }}{% endfor %}{% if add_generation_prompt %}a:"
        + cue
        + "{% endif %}"
    )


def write_json_model(folder, chat_template=TEMPLATE):
    write_chat_model(folder, eos_token_id=CHARACTERS.index(EOS))
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = spell.pre_tokenize_str("".join(CHARACTERS))[0][0]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": chat_template, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def greedy_text(prompt, length, letters=""):
    """By the oracle, with no choice but `letters` if there are any. An EOS does not end it."""
    bias = {CHARACTERS.index(letter): 100 for letter in letters}
    params = SamplingParams(temperature=0, max_tokens=length, logit_bias=bias)
    answer = oracle.decode(golden().target, list(map(CHARACTERS.index, prompt)), params)
    return "".join(CHARACTERS[token] for token in answer)


def client_of(url, **options):
    return openai.OpenAI(
        base_url=url, max_retries=0, timeout=PATIENCE, **{"api_key": KEY} | options
    )


@contextmanager
def served(engine, **options):
    """A server in this process, and a client of its HTTP port."""
    with (
        Running(lambda: engine, http_port=0, **options) as server,
        client_of(server.ready().http_url) as client,
    ):
        yield server, client


def listening(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def text_of_stream(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def complete(client, prompt, **fields):
    """By `/v1/completions`, whose own method in `openai` is deprecated."""
    body = {"model": "tiny", "prompt": prompt, "temperature": 0} | fields
    return client.post("/completions", body=body, cast_to=object)["choices"][0]["text"]


def post(client, route, **body):
    """The reply as JSON, or if `stream` is set, the list of its chunks."""
    url = str(client.base_url.join(route))
    if not body.get("stream"):
        return client.post(url, body=body, cast_to=object)
    chunks = client.post(
        url, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
    )
    return list(chunks)


def ids_of(text):
    return list(map(CHARACTERS.index, text))


def text_of(token_ids):
    return "".join(CHARACTERS[token] for token in token_ids).replace(EOS, "")
