"""The `eaglejax train` pipeline: validate, write the corpus, train, evaluate and export.

Each stage resumes from what an earlier run left in the output folder.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from eaglejax.checkpoint.load import load_target, read_target_config
from eaglejax.checkpoint.source import Source, find_source
from eaglejax.draft.loading.load import load_head
from eaglejax.draft.registry import TrainableConfig, TrainableHead, trainable
from eaglejax.errors import EaglejaxError
from eaglejax.models.target import Target
from eaglejax.tokenizer.tokenizer import load_tokenizer
from eaglejax.train.checkpoints import Checkpoints, TrainProgress
from eaglejax.train.data.conversations import ConversationGenerator
from eaglejax.train.data.corpus import Corpus, Entry, lane_for
from eaglejax.train.data.dataset import read_examples
from eaglejax.train.data.generate import fill_corpus
from eaglejax.train.data.validate import DatasetSummary, validate_dataset
from eaglejax.train.evaluate import evaluate_head, hold_out
from eaglejax.train.export.card import CARD, PLOT, card, plot
from eaglejax.train.export.formats import export_head
from eaglejax.train.export.output import Output, claim_output
from eaglejax.train.init import choose_vocabulary, fingerprint, is_anchored, new_head
from eaglejax.train.job import Job, choose_layout, hub_name
from eaglejax.train.loop import TrainSetup, train
from eaglejax.train.loss import needed_layers
from eaglejax.train.methods import DEFAULT_METHOD, METHODS, recipe_of
from eaglejax.train.methods.recipe import Sample
from eaglejax.train.progress import budget_bar, say
from eaglejax.train.step import TrainState, choose_mesh, init_train_state
from eaglejax.train.unpack import dequantised
from eaglejax.utils.json_config import JsonConfig
from eaglejax.utils.system import write_atomically

SAMPLED_ANSWERS, SAMPLED_WITH_STATES = 256, 32
FINE_TUNING_LR_SCALE = 0.3  # the full learning rate would undo what an existing head has learnt


class Plan(NamedTuple):
    """Everything that can be loaded and validated before the long work starts."""

    target: Target
    mesh: Mesh | None
    generator: ConversationGenerator
    config: TrainableConfig
    existing: TrainableHead | None  # given by --from-head
    layout: str
    data: DatasetSummary | None
    source: str  # identifies what the corpus is made from; stored in its shards
    verifier: dict[str, object]  # how the speculators layout names the target


def train_head(job: Job) -> None:
    """Train a head as `job` describes, and publish it in `job.output`."""
    with claim_output(job.output, job.overwrite) as output:
        # Never reuse a head that an earlier run left unpublished, as its flags may have differed.
        # If they were the same, the last checkpoint yields that head again.
        _make_head(job, _plan(job), output)
        output.local_target.unlink(missing_ok=True)  # it names the old head's target
        output.publish()
        if hub_name(job.model) is None:
            path = Path(job.model).expanduser().resolve()
            write_atomically(output.local_target, bytes(path))
    say(f"Wrote {job.output}")
    say(f"{output.work} holds the corpus, and is only needed to train again: do not upload it")


def _plan(job: Job) -> Plan:
    model = find_source(job.model, job.revision)
    target_config, _ = read_target_config(model, job.dtype)
    max_length = min(job.max_length, target_config.max_positions)
    tokenizer = load_tokenizer(model.tokenizer_folder, job.trust_special_tokens)
    generator = ConversationGenerator(tokenizer, max_length, target_config.eos_token_ids)
    if job.data:
        data = validate_dataset(
            job.data, job.regenerate, lambda example: generator.read(example).shortfall
        )
        text = data.digest
    else:
        generator.check_room_for_prompts()
        data, text = None, "its own"
    mesh = choose_mesh(target_config, job.tensor_parallel_size)
    target = load_target(model, job.dtype, mesh, quantization=job.quantization)
    if job.from_head is None:
        existing = None
        config = METHODS[job.method or DEFAULT_METHOD](target.config, "bfloat16", job.head_sizes)
    else:
        existing = _existing_head(job.from_head, job.method, target)
        config = existing.config
    layout = choose_layout(job.layout, config, target.config)
    layers = needed_layers(config, target.config)
    source = (
        f"layers {layers} of {fingerprint(target)}, on {text} text of {max_length} tokens "
        f"from tokenizer {generator.digest}"
    )
    verifier = _verifier(job.model, model)
    return Plan(target, mesh, generator, config, existing, layout, data, source, verifier)


def _existing_head(path: str, method: str | None, target: Target) -> TrainableHead:
    head = trainable(load_head(path, _without_float16(target)))
    if method not in (None, head.config.method):
        raise EaglejaxError(f"--method is {method}, but --from-head is {head.config.method}")
    head = dequantised(head, head.config.dtype)
    recipe_of(head.config).adopt(head, target)
    return head


def _without_float16(target: Target) -> Target:
    """Relabel a float16 target as bfloat16, for loading a head beside it.

    A head takes its target's dtype, and its gradients would underflow in float16.
    """
    if target.config.dtype != "float16":
        return target
    copy = jax.tree.map(lambda weight: weight, target)
    copy.config = replace(target.config, dtype="bfloat16")
    return copy


def _make_head(job: Job, plan: Plan, output: Output) -> None:
    """Write the corpus, train the head, and stage its files for publishing."""
    say(f"The {plan.config.title} head will be written in the {plan.layout} layout")
    output.keep_work_out_of_uploads()
    if plan.data and plan.data.unused_keys:
        say(f"These keys of --data are not used: {', '.join(map(repr, plan.data.unused_keys))}")
    if plan.data and plan.data.shortfalls:
        write_atomically(output.skipped, plan.data.listing.encode(errors="backslashreplace"))
        for line in plan.data.summary():
            say(line)
        say(f"{output.skipped} lists them all")
    else:
        output.skipped.unlink(missing_ok=True)
    entries = _write_corpus(job, plan, output.corpus)
    lane = lane_for(entries, plan.generator.max_length)
    lr_scale = 1.0 if plan.existing is None else FINE_TUNING_LR_SCALE
    setup = TrainSetup(plan.target, *hold_out(entries), lane, job.train_budget, lr_scale)
    origin = f"{plan.source}, {plan.config}, {plan.existing and fingerprint(plan.existing)}"
    checkpoints = Checkpoints(output.checkpoints, hashlib.sha256(origin.encode()).hexdigest())
    state, progress = _begin(plan, setup.training, checkpoints)
    if setup.spent(progress) < 1:
        devices = plan.mesh.size if plan.mesh else 1
        say(f"Training on {devices} device(s), from step {progress.steps:,}")
    else:
        say(f"The budget is spent: exporting the checkpoint of step {progress.steps:,}")
    head = train(setup, state, progress, checkpoints).head

    with output.staging() as folder:
        export_head(head, plan.target, folder, plan.layout, plan.verifier)
        exported = trainable(load_head(folder, plan.target))
        evaluation = evaluate_head(exported, plan.target, setup.held_out, lane)
        text = card(job, plan.layout, head, entries, progress, evaluation)
        write_atomically(folder / CARD, text.encode())
        write_atomically(folder / PLOT, plot(progress))
    say(f"acceptance length {evaluation.acceptance_length:.2f} on held-out prompts")


def _write_corpus(job: Job, plan: Plan, folder: Path) -> list[Entry]:
    """Extend the corpus until its budget is spent, and return the entries within the budget."""
    corpus, budget = Corpus(folder, plan.source), job.corpus_budget
    examples = read_examples(job.data, job.regenerate) if job.data else None
    layers = needed_layers(plan.config, plan.target.config)
    available = plan.data.examples if plan.data else np.inf

    def spent() -> float:
        return max(budget.spent(corpus.tokens, corpus.seconds), len(corpus.entries) / available)

    say(f"Writing the corpus, from {corpus.tokens:,} tokens")
    with budget_bar("Corpus", spent()) as show:
        for _ in fill_corpus(corpus, plan.target, layers, plan.generator, examples, budget):
            show(spent())
            say(f"{len(corpus.entries):,} conversations, {corpus.tokens:,} tokens ({spent():.0%})")
    entries = corpus.first(budget.amount) or corpus.entries
    if plan.data and len(entries) < available:
        say(f"The corpus's budget took only {len(entries):,} of the data's {available:,} answers")
    return entries


def _begin(
    plan: Plan, entries: Sequence[Entry], saved: Checkpoints
) -> tuple[TrainState, TrainProgress]:
    """Restore the last checkpoint, or else start from the existing head or a new one."""
    resuming, head, size = saved.exist(), plan.existing, plan.config.draft_vocab_size
    if head and not any(np.isin(entry.answer(), head.target_ids).any() for entry in entries):
        raise EaglejaxError("--from-head can draft no token of these answers: train a new head")
    sample = _sample(entries)
    if head is None:
        # Choosing a vocabulary is slow, and a checkpoint will overwrite it anyway.
        vocabulary = np.arange(size) if resuming else choose_vocabulary(plan.target, entries, size)
        head = new_head(plan.config, plan.target, vocabulary, sample)
    units = recipe_of(plan.config).units(head, sample.features)
    state = init_train_state(head, is_anchored(head, plan.target), units, plan.mesh)
    return saved.restore(state) if resuming else (state, TrainProgress())


def _sample(entries: Sequence[Entry]) -> Sample:
    text = [entry.answer() for entry in entries[:SAMPLED_ANSWERS]]
    states = [e.read().features[e.prompt_length - 1 : -1] for e in entries[:SAMPLED_WITH_STATES]]
    return Sample(np.concatenate(text), np.concatenate(states))


def _verifier(name: str, model: Source) -> dict[str, object]:
    """Describe the target for the speculators layout.

    A local target gets no name: its path is private, and its folder's name may be another model's.
    """
    config = JsonConfig.read_optional(model.folder / "config.json")
    return {"name_or_path": hub_name(name), "architectures": config.texts("architectures")}
