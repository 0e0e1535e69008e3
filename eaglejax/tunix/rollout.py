"""`eaglejax.tunix.Rollout`: tunix's rollout interface, implemented with `generate` and `score`."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from eaglejax.checkpoint.hub import ModelName
from eaglejax.checkpoint.weights import on_host
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.arguments import checked_models
from eaglejax.decode.generate import generate
from eaglejax.decode.weight_format import AUTO, check_weight_format
from eaglejax.draft.loading.load import load_head
from eaglejax.draft.registry import AnyHead
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import without_mesh
from eaglejax.models.target import Target
from eaglejax.ops.matmul import without_adapters
from eaglejax.tunix import settings
from eaglejax.tunix.families import candidate_mappings
from eaglejax.tunix.mirror import Mirror, named_weights, shardings
from eaglejax.tunix.probe import verified_mapping
from eaglejax.tunix.tokens import PAD, encoded, padded, trained_logprobs


class Rollout(BaseRollout):
    """A tunix rollout engine that decodes speculatively.

    Pass it, or a `functools.partial` of it, as `ClusterConfig(rollout_engine=...)`.
    Tunix supplies the first four arguments. `head` is a Hub name, a folder or `load_head`'s result.
    `speculative_config` is `generate`'s, but "auto" drafts n-grams if there is no head, and None
    decodes plainly. `lora_alpha` is needed only if it cannot be read from the actor.
    `weight_format` is `generate`'s.

    The KV pool exists only inside `generate`'s program, so its memory is free between calls.
    """

    @without_mesh()
    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        head: ModelName | AnyHead | None = None,
        speculative_config: Mapping[str, Any] | str | None = "auto",
        lora_alpha: float | None = None,
        weight_format: str = AUTO,
    ) -> None:
        check_weight_format(weight_format)
        self._weight_format = weight_format
        settings.check_config(rollout_config, rollout_config)
        head, self._speculation = _resolve_drafter(head, speculative_config)
        candidates = candidate_mappings(rollout_actor)
        dtype = settings.rollout_dtype(rollout_config, candidates[0].config)
        mesh = settings.rollout_mesh(rollout_config, mesh, candidates[0].config)
        lora_alpha = settings.lora_alpha_of(rollout_actor, lora_alpha)

        mapping = verified_mapping(rollout_actor, candidates, lora_alpha, mesh)
        mapping = replace(mapping, config=replace(mapping.config, dtype=dtype))
        self._mirror = Mirror(mapping, named_weights(nnx.state(rollout_actor)), lora_alpha, mesh)
        self._head = _place_head(self._mirror.target, head, self._speculation, mesh)
        checked_models("Rollout", self._mirror.target, self._head, self._speculation)
        self._tokenizer, self._training = tokenizer, rollout_config
        self._calls = itertools.count()
        self._actor: nnx.Module | None = rollout_actor  # until `_catch_up` or `update_params`
        self._catching_up = threading.Lock()  # agents call from several threads
        self.tokens_a_round = 1.0  # the last call's acceptance length; 1 if no draft was accepted

    @without_mesh()
    def generate(
        self, prompts: str | Sequence[str], rollout_config: RolloutConfig, **unknown: Any
    ) -> RolloutOutput:
        """Generate an answer for each prompt. As in tunix's sampler, the stop token is left out."""
        if unknown:
            raise EaglejaxError(f"Rollout.generate takes no {min(unknown)!r}")
        settings.check_config(rollout_config, self._training)
        self._catch_up()
        sequences = self._encoded(prompts)
        longest, configured = max(map(len, sequences)), rollout_config.max_prompt_length
        width = configured if longest <= configured else _power_of_two(longest)
        answers = self._generate_answers(sequences, width, rollout_config)
        prompt_ids, logprobs = padded(sequences, width, left=True), None
        if rollout_config.return_logprobs:
            # Rescore: `generate`'s logprobs are either before temperature or after top-k and top-p.
            answer_ids = padded(answers, self._new_tokens(rollout_config))
            temperature = settings.logprob_temperature(rollout_config)
            scores = trained_logprobs(self._mirror.target, prompt_ids, answer_ids, temperature)
            logprobs = [row[: len(answer)] for row, answer in zip(scores, answers, strict=True)]
        return RolloutOutput(
            text=[self._tokenizer.decode(answer.tolist()) for answer in answers],
            logits=None,
            tokens=answers,
            left_padded_prompt_tokens=prompt_ids,
            logprobs=logprobs,
        )

    @without_mesh()
    def get_per_token_logps(
        self,
        prompt_tokens: Int32[Array, "rows prompt"],
        completion_tokens: Int32[Array, "rows answer"],
    ) -> Float[Array, "rows answer"]:
        """Score completions at the training config's temperature, as tunix's trainer does."""
        prompts, answers = on_host(prompt_tokens), on_host(completion_tokens)
        if prompts.ndim != 2 or answers.ndim != 2 or not 0 < len(prompts) == len(answers):
            raise EaglejaxError(
                "prompt_tokens and completion_tokens must be [batch, length] for one batch, "
                f"not {list(prompts.shape)} and {list(answers.shape)}"
            )
        self._catch_up()
        temperature = settings.logprob_temperature(self._training)
        return jnp.asarray(trained_logprobs(self._mirror.target, prompts, answers, temperature))

    @without_mesh()
    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        """Copy in the actor's new weights: all of them, or only LoRA's, as their names show."""
        if isinstance(params, nnx.State) and not params:
            return  # with `offload_to_cpu`, tunix keeps sending back the state of `model()`
        with jax.transfer_guard("allow"):  # on a CPU, tunix forbids moving even a scalar
            self._mirror.update(named_weights(params))
        self._actor = None

    def pad_id(self) -> int:
        return PAD

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Return None. Given the actor, tunix would assume shared weights and send no updates."""

    def _catch_up(self) -> None:
        """Copy the actor again before the first rollout, unless it was sent or freed since.

        Tunix restores a checkpoint into the actor after it has built this engine, and sends no
        weights until the next step has ended.
        """
        with self._catching_up:
            if self._actor is None:
                return
            state = nnx.state(self._actor)
            if not any(map(_is_freed, named_weights(state).values())):
                self.update_params(state)
            self._actor = None

    def _encoded(self, prompts: str | Sequence[str]) -> list[list[int]]:
        prompts = [prompts] if isinstance(prompts, str) else prompts  # as agents send theirs
        if not len(prompts):
            raise EaglejaxError("prompts must be a list of strings, with at least one")
        if others := [prompt for prompt in prompts if not isinstance(prompt, str)]:
            raise EaglejaxError(f"each prompt must be a string, not a {type(others[0]).__name__}")
        return [encoded(self._tokenizer, prompt) for prompt in prompts]

    def _generate_answers(
        self, sequences: list[list[int]], width: int, config: RolloutConfig
    ) -> list[Int32[np.ndarray, "tokens"]]:
        configured = () if config.eos_tokens is None else config.eos_tokens
        stop_ids = list(configured) or [self.eos_id()]
        # Tunix passes the same seed at every call. `generate` folds in each sequence's index.
        key = jax.random.fold_in(settings.seed_key(config.seed), next(self._calls))
        out = generate(
            self._mirror.target,
            self._head,
            padded(sequences, width).clip(0),
            np.array([len(row) for row in sequences], np.int32),
            key=key,
            max_new_tokens=self._new_tokens(config),
            eos_token_ids=stop_ids,
            speculative_config=self._speculation,
            weight_format=self._weight_format,
            **settings.sampling(config),
        )
        tokens, lengths, rounds = map(on_host, (out.tokens, out.lengths, out.rounds))
        # The first new token comes from prefill, not from a round.
        self.tokens_a_round = float((lengths - 1).sum() / rounds.sum()) if rounds.any() else 1.0
        lengths = lengths - np.isin(tokens[np.arange(len(sequences)), lengths - 1], stop_ids)
        lengths = np.minimum(lengths, config.max_tokens_to_generate)
        return [row[:length].copy() for row, length in zip(tokens, lengths, strict=True)]

    def _new_tokens(self, config: RolloutConfig) -> int:
        """Round an agent's remaining token budget up to a power of two, to limit recompilation."""
        asked, budget = config.max_tokens_to_generate, self._training.max_tokens_to_generate
        return asked if asked >= budget else min(_power_of_two(asked), budget)


def _is_freed(weight: Array) -> bool:
    return isinstance(weight, jax.Array) and weight.is_deleted()


def _power_of_two(least: int) -> int:
    return 1 << (int(least) - 1).bit_length()


def _resolve_drafter(
    head: ModelName | AnyHead | None, speculative_config: Any
) -> tuple[ModelName | AnyHead | None, dict[str, Any] | None]:
    """Return the head, which `speculative_config` may name, and the config for `generate`."""
    if speculative_config is None:
        if head is not None:
            raise EaglejaxError("speculative_config=None decodes plainly: leave out the head")
        return None, None
    keys = {} if speculative_config == "auto" else speculative_config
    named = SpeculativeConfig.parse(keys).model
    if head is not None and named is not None:
        raise EaglejaxError("name the head once: as `head`, or as speculative_config's 'model'")
    return named if head is None else head, {**keys, "model": None}


def _place_head(
    target: Target, head: Any, speculation: Mapping[str, Any] | None, mesh: Mesh
) -> AnyHead | None:
    """Load or move the head onto the target's devices."""
    if speculation is None or head is None:
        return None
    if not isinstance(head, AnyHead):
        # A head may copy rows of the output layer. It was trained on the model with no adapter.
        return load_head(head, without_adapters(target), aux_layers=speculation.get("aux_layers"))
    if head.config.dtype != target.config.dtype:
        raise EaglejaxError(
            f"the head computes in {head.config.dtype}, and the rollout in {target.config.dtype}: "
            "pass the head's name or folder instead"
        )
    return jax.device_put(head, shardings(head, mesh))
