"""Short imitations of each family's tokenizer and chat template, and an engine's deltas."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from eaglejax import SamplingParams
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler_output import SampledToken
from eaglejax.replies import ReplyFormat, ToolUse
from eaglejax.tokenizer.tokenizer import Tokenizer

END, SPELT = "<|end|>", "\0"  # `ids_of` cuts text at SPELT, so a marker with one inside is spelt
USER = {"role": "user", "content": "Hi"}


def deepseek(text):
    return text.replace("|", "\uff5c").replace("^", "\u2581")


@dataclass(frozen=True)
class Model:
    """`calls` is the Jinja for a turn's calls, and `cue` is what follows the assistant's header."""

    parser: str
    calls: str
    markers: tuple = ()
    special: tuple = ()
    thought: tuple = ("<think>\n", "\n</think>\n\n")
    cue: str = ""
    shows_tools: bool = True

    @property
    def template(self):
        opening, closing = self.thought
        return (
            "{% if tools %}<|turn|>{{ tools | tojson }}<|end|>{% endif %}" * self.shows_tools
            + "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.reasoning_content %}"
            + f"{opening}{{{{ m.reasoning_content }}}}{closing}"
            + "{% endif %}{{ m.content or '' }}{% if m.tool_calls %}"
            + self.calls
            + "{% endif %}<|end|>{% endfor %}"
            + f"{{% if add_generation_prompt %}}<|turn|>assistant:{self.cue}{{% endif %}}"
        )


def each_call(text, between=""):
    start = "{% for c in m.tool_calls %}{% set f = c.function %}"
    return start + text + f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


def each_pair(text):
    return "{% for k, v in f.arguments.items() %}" + text + "{% endfor %}"


CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
RAW = "{{ v if v is string else v | tojson }}"
NINE = "{{ raise_exception('nine characters') if c.id | length != 9 }}"
ONE = "{{ raise_exception('one call a turn') if m.tool_calls | length > 1 }}"
THINK = ("<think>", "</think>")
HERMES = ("<tool_call>", "</tool_call>", *THINK)
GLM = (*HERMES, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
DEEPSEEK = "calls^begin calls^end call^begin call^end sep".split()  # noqa: SIM905
DEEPSEEK = (*(deepseek(f"<|tool^{word}|>") for word in DEEPSEEK), *THINK)
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% elif v is none %}None{% else %}{{ v | tojson }}"
    "{% endif %}{% endmacro %}"
)
QWEN_CALLS = each_call(f"<tool_call>\n{CALL}\n</tool_call>", "\n")
XML_VALUE = "{{ v | tojson if v is iterable and v is not string else v }}"
XML_PAIRS = each_pair(f"<parameter={{{{ k }}}}>\n{XML_VALUE}\n</parameter>\n")
XML_CALLS = each_call(
    f"<tool_call>\n<function={{{{ f.name }}}}>\n{XML_PAIRS}</function>\n</tool_call>", "\n"
)
GLM_PAIR = f"<arg_key>{{{{ k }}}}</arg_key>@<arg_value>{RAW}</arg_value>@"
GLM_CALLS = each_call(f"<tool_call>{{{{ f.name }}}}@{each_pair(GLM_PAIR)}</tool_call>")
DSML_PAIR = '<|DSML|parameter name="{{ k }}" string="{{ (v is string) ! tojson }}">'
DSML_PAIR += RAW.replace("|", "!") + "</|DSML|parameter>\n"
DSML_CALL = f'<|DSML|invoke name="{{{{ f.name }}}}">\n{each_pair(DSML_PAIR)}</|DSML|invoke>\n'
DSML_CALLS = f"<|DSML|function_calls>\n{each_call(DSML_CALL)}</|DSML|function_calls>"


def deepseek_calls(call, between=""):
    calls = each_call(f"<|tool^call^begin|>{call}<|tool^call^end|>", between)
    return deepseek(f"<|tool^calls^begin|>{calls}<|tool^calls^end|>")


V3_CALLS = deepseek_calls(
    "function<|tool^sep|>{{ f.name + '\n```json\n' + f.arguments + '\n```' }}", "\n"
)
KIMI = "calls_section_begin call_begin call_argument_begin call_end calls_section_end".split()  # noqa: SIM905
KIMI = [f"<|tool_{word}|>" for word in KIMI]
KIMI_CALL = KIMI[1] + "{{ c.id }}" + KIMI[2] + "{{ f.arguments | tojson }}" + KIMI[3]
MODELS = {
    "qwen": Model("qwen", QWEN_CALLS, HERMES),
    "qwen-in-text": Model("qwen", QWEN_CALLS),
    "qwen-xml": Model("qwen_xml", XML_CALLS, HERMES),
    "glm-4.5": Model("glm45_moe", GLM_CALLS.replace("@", "\n"), GLM),
    "glm-4.7": Model("glm45_moe", GLM_CALLS.replace("@", ""), GLM),
    "llama": Model(
        "llama",
        ONE + each_call(CALL.replace('"arguments"', '"parameters"')),
        THINK,
        ("<|python_tag|>",),
    ),
    "mistral": Model(
        "mistral", f"[TOOL_CALLS] [{each_call(NINE + CALL, ', ')}]", THINK, ("[TOOL_CALLS]",)
    ),
    "mistral-nemo": Model(
        "mistral",
        "[TOOL_CALLS][" + each_call(NINE + CALL[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]",
        THINK,
        ("[TOOL_CALLS]",),
    ),
    "mistral-args": Model(
        "mistral",
        each_call("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
        thought=("[THINK]", "[/THINK]"),
    ),
    "gemma4": Model(
        "gemma4",
        GEMMA_VALUE
        + each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        special=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        thought=("<|channel>thought\n", "\n<channel|>"),
    ),
    "deepseek-v3": Model(
        "deepseek_v3", "{% if m.content is none %}" + V3_CALLS + "{% endif %}", DEEPSEEK
    ),
    "deepseek-v3.1": Model(
        "deepseek_v31", deepseek_calls("{{ f.name + '<|tool^sep|>' + f.arguments }}"), DEEPSEEK
    ),
    "deepseek-v3.2": Model(
        "deepseek_v32", deepseek(DSML_CALLS).replace("!", "|"), (deepseek("|DSML|"), *THINK)
    ),
    "kimi": Model("kimi_k2", KIMI[0] + each_call(KIMI_CALL) + KIMI[4], (*KIMI, *THINK)),
}
QWEN = MODELS["qwen"]
PLAIN = Model("passthrough", "", thought=("", ""), shows_tools=False)


def make_tokenizer(model, **settings):
    """A token for each byte, a few that are longer, and the model's markers."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = sorted(spell.alphabet())
    pairs = [("\n", "\n"), ("\n", "{"), (">", "\n"), (">", "{"), ('"', "}"), ("}", "}"), ("<", "/")]
    merges = [tuple(spell.pre_tokenize_str(text)[0][0] for text in pair) for pair in pairs]
    vocabulary += map("".join, merges)
    pipeline = tokenizers.Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, merges))
    pipeline.pre_tokenizer, pipeline.decoder = spell, decoders.ByteLevel()
    pipeline.add_special_tokens([END, "<|turn|>", *model.special])
    pipeline.add_tokens([AddedToken(marker, normalized=False) for marker in model.markers])
    backend = PreTrainedTokenizerFast(
        tokenizer_object=pipeline, chat_template=model.template, **settings
    )
    return Tokenizer(backend, Path())


def tool(name, properties, strict=False, **more):
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def assistant(calls, content=None, **more):
    """A message as a client sends it back. A call is a name and arguments."""
    listed = [
        {
            "id": f"call{index:05}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed, **more}


@dataclass
class Reply:
    reasoning: str
    content: str
    calls: list
    finish_reason: str
    reasoning_tokens: int
    engine_text: str


class Chat:
    """A model's tokenizer and `ReplyFormat`."""

    def __init__(self, tokenizer, **flags):
        self.tokenizer, self.format = tokenizer, ReplyFormat(tokenizer, **flags)
        self.eos, self.size = self.ids_of(END)[0], tokenizer.pipeline.get_vocab_size()

    def ids_of(self, text):
        return [token for part in text.split(SPELT) for token in self.tokenizer.encode(part)]

    def prompt(self, messages, **options):
        return self.tokenizer.encode_chat(self.tokenizer.escape_chat(messages, options), options)

    def written(self, message):
        """What the template writes for an assistant's message: what the model would have said."""
        text = self.tokenizer.render_chat([USER, message], add_generation_prompt=False)
        return text.partition("assistant:")[2].removesuffix(END)

    def plan(self, tools=(), form=None, messages=(USER,), options=None, separate=True, **use):
        prompt, use = self.prompt(list(messages), **options or {}), ToolUse(tools, **use)
        return self.format.plan(prompt, use, form, options or {}, separate_reasoning=separate)

    def read(self, plan, said, rng=None, **params):
        """Parse what the engine gives for `said`: at once, or in random deltas.

        Text is followed by an EOS. Token ids are taken as they are.
        """
        token_ids = self.ids_of(said + END) if isinstance(said, str) else said
        params = SamplingParams(**{"max_tokens": len(token_ids)} | params)
        rules = RequestRules(self.size, (self.eos,), 10**6, 10**6, self.tokenizer)
        (request,) = rules.samples(plan.prompt_ids, params)
        parser, deltas = plan.parser(skip_special_tokens=params.skip_special_tokens), []
        request.on_round = lambda d: deltas.append(
            parser.feed(d.text, d.token_ids, d.finish_reason, d.stop_reason)
        )
        while not request.finished:
            start = len(request.output.token_ids)
            tokens = token_ids[start : start + rng.randint(1, 4) if rng else None]
            request.add_round([SampledToken(token, 0.0, 1, ()) for token in tokens], 0, 0)
        self.last_calls = [call for delta in deltas for call in delta.tool_calls]
        return Reply(
            "".join(delta.reasoning for delta in deltas),
            "".join(delta.content for delta in deltas),
            [(call.name, json.loads(call.arguments)) for call in self.last_calls],
            deltas[-1].finish_reason,
            parser.reasoning_tokens,
            request.output.text,
        )


@cache
def chat_of(model):
    return Chat(make_tokenizer(MODELS.get(model, model)))
