"""Plain decoding in NumPy: no cache, no tree, and vLLM's sampling written out with a sort.

It shares two things with the decoder, each tested apart: the target's cache-free pass, against
transformers, and the noise, against its distribution.
"""

import jax
import numpy as np

from eaglejax import SamplingParams
from eaglejax.sampling import gumbel

WIDTH = 128

_forward = jax.jit(lambda target, tokens: target(tokens[None])[0])
_gumbel = jax.jit(gumbel)


def all_logits(target, tokens):
    padded = np.pad(np.int32(tokens), (0, -len(tokens) % WIDTH))
    return np.asarray(_forward(target, padded), np.float64)[: len(tokens)]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def noise(key, position, vocab):
    ids = np.arange(vocab, dtype=np.int32)
    return np.asarray(_gumbel(np.uint32([key]), np.int32([position]), ids))[0]


def truncated(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Scaled logits, minus infinity for the tokens that may not be drawn."""
    scores = logits / temperature
    probs = np.exp(log_softmax(scores))
    scores = np.where(probs >= min_p * probs.max(), scores, -np.inf)
    order = np.argsort(-scores, kind="stable")
    if 0 < top_k < len(scores):
        scores = np.where(scores >= scores[order[top_k - 1]], scores, -np.inf)
    if top_p < 1:
        probs = np.exp(log_softmax(scores))[order]
        scores[order[np.cumsum(probs) - probs >= top_p]] = -np.inf
    return scores


def penalised(logits, prompt, output, params, stop_ids):
    logits = logits.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if len(output) < params.min_tokens:
        logits[list(stop_ids)] = -np.inf
    for token in {*prompt, *output}:
        factor = params.repetition_penalty
        logits[token] = logits[token] / factor if logits[token] > 0 else logits[token] * factor
    for token in set(output):
        logits[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    return logits


def processed(logits, prompt, output, params, stop_ids=(), allowed=None):
    """What the next token is drawn from. vLLM lifts a tiny temperature."""
    scores = penalised(logits, prompt, output, params, stop_ids)
    if allowed is not None:
        is_legal = np.isin(np.arange(len(scores)), allowed(output))
        scores = np.where(is_legal, scores if scores[is_legal].max() > -np.inf else logits, -np.inf)
    if not params.temperature:
        return scores
    temperature = max(params.temperature, 0.01)
    return truncated(scores, temperature, params.top_k, params.top_p, params.min_p)


def decode(target, prompt, params: SamplingParams, limit=WIDTH, key=None, likely=(), allowed=None):
    """The new tokens. One pass serves for as long as they agree with `likely`, to save time."""
    key = key if key is not None else (0, params.seed or 0)
    eos, stops = set(target.config.eos_token_ids), set(params.stop_token_ids or ())
    output, likely = [], list(likely)
    ahead = all_logits(target, [*prompt, *likely])[len(prompt) - 1 :]
    while len(prompt) + len(output) < limit and len(output) != params.max_tokens:
        agrees = output == likely[: len(output)]
        logits = ahead[len(output)] if agrees else all_logits(target, [*prompt, *output])[-1]
        scores = processed(logits, prompt, output, params, eos | stops, allowed)
        if params.temperature:
            scores += noise(key, len(prompt) + len(output), len(scores))
        output.append(int(scores.argmax()))
        if output[-1] in stops or (output[-1] in eos and not params.ignore_eos):
            break
    return output
