"""Time speculative against plain decoding under JSON schemas.

    python -m benchmarks.structured

Both decoders have the same grammar, and take each prompt in turn. Times include compiling it. Exits
with 1 if an answer is invalid or differs.
"""

import json
from pathlib import Path

import jsonschema
import typer
import yaml

from eaglejax import SamplingParams, StructuredOutputsParams
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.cli.terminal import show_table
from eaglejax.engine.prompts import read_chat
from eaglejax.measure.bench import EnginePair, sized_for
from eaglejax.measure.runs import timed_run
from eaglejax.progress import progress_bar

TASKS = Path(__file__).with_suffix(".yaml")
MAX_TOKENS = 192


def schema_of(field):
    """Expand the task file's shorthand for a field into a JSON schema."""
    match field:
        case str():
            return {"type": field}
        case list():
            return {"enum": field}
        case {"items": items, "most": most}:
            return {"type": "array", "items": schema_of(items), "minItems": 1, "maxItems": most}
    return {
        "type": "object",
        "properties": {name: schema_of(each) for name, each in field.items()},
        "required": list(field),
        "additionalProperties": False,
    }


def load_tasks(path=TASKS):
    """Return each task's question and schema."""
    tasks = yaml.safe_load(path.read_text())
    return [(f"{task['ask']}\nAnswer in JSON.", schema_of(task["fields"])) for task in tasks]


def is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


@with_flag_groups
def main(
    model_flags: ModelFlags,
    tasks: Path = TASKS,
    temperature: float = 0,
    disable_any_whitespace: bool = False,
):
    loaded, args = model_flags.load(enable_prefix_caching=False)
    questions, schemas = zip(*load_tasks(tasks), strict=True)
    prompts = [read_chat(loaded, [{"role": "user", "content": text}]) for text in questions]
    longest = max(len(prompt.token_ids) for prompt in prompts) + MAX_TOKENS
    engines = EnginePair(loaded, sized_for(args, loaded, [longest]))
    engines.warm_up()

    def run(engine, prompt, schema):
        output = StructuredOutputsParams(json=schema, disable_any_whitespace=disable_any_whitespace)
        settings = {"temperature": temperature, "seed": 0, "max_tokens": MAX_TOKENS}
        return timed_run(engine, [prompt], SamplingParams(**settings, structured_outputs=output))

    runs = {engines.plain: [], engines.speculative: []}
    for engine in runs:  # the first grammar indexes the vocabulary
        run(engine, prompts[0], {"type": "null"})
    with progress_bar() as bar:
        for index in bar.track(range(len(prompts)), description="Decoding"):
            for engine in list(runs)[:: 1 if index % 2 else -1]:
                runs[engine].append(run(engine, prompts[index], schemas[index]))

    result = engines.summary("all", *runs.values())
    outputs = [each.requests[0].output for each in runs[engines.speculative]]
    finished = [
        (o.text, s) for o, s in zip(outputs, schemas, strict=True) if o.finish_reason == "stop"
    ]
    valid = sum(is_valid(*answer) for answer in finished)
    speedup = f"{result.speedup:.2f}x; {result.decoding_speedup:.2f}x after the first token"
    rows = [
        ("Finished", f"{len(finished)} of {len(outputs)}, of which {valid} are valid"),
        ("Tokens an answer", f"{sum(len(o.token_ids) for o in outputs) / len(outputs):.0f}"),
        ("Acceptance length", f"{result.acceptance.tokens_per_round:.2f}"),
        ("Plain", f"{result.plain.tokens_per_second:.1f} tokens/s"),
        ("Speculative", f"{result.speculative.tokens_per_second:.1f} tokens/s"),
        ("Speed-up", speedup),
        ("Same tokens", str(result.equality)),
    ]
    show_table(("", ""), rows)
    if valid < len(finished) or not result.equality.equal:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
