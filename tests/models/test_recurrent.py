"""The ways in which Qwen3.5 and Qwen3-Next are stored and used, against Transformers."""

from dataclasses import replace
from functools import partial
from random import Random

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.families import target_config
from eaglejax.decode.setup import CPU
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.models.target import Target
from eaglejax.quantised import QuantisedWeight
from eaglejax.train.data.conversations import TurnRequest
from eaglejax.train.data.recorder import Recorder
from tests import oracle
from tests.checkpoint.test_lora import factors, write_adapter
from tests.draft.mtp_references import read_folder
from tests.models.folders import assert_same, refused, without, write_folder
from tests.models.latent_cases import BLOCK_FP8, write_quantised
from tests.models.references import (
    NEW,
    PROMPTS,
    RECURRENT_CASES,
    TOKENS,
    assert_decoded_as,
    decode,
    random_model,
    randomised,
    reference_config,
    reference_logits,
    sampled,
    torch,
    transformers,
)
from tests.quantised.packers import weights_of
from tests.tiny import RECURRENT, tiny_pair

logits_of = partial(jax.jit(Target.__call__), token_ids=TOKENS)
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
VISION |= {"out_hidden_size": 48, "num_position_embeddings": 4, "patch_size": 2}
MODULE = "model.layers.0.linear_attn."


@pytest.mark.parametrize("case", sampled(["qwen3.5", "qwen3.5-moe"], "qwen3.5-moe"))
def test_target_and_drafter_are_read_out_of_a_multimodal_checkpoint(case, reference, tmp_path):
    text = reference_config(case)
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"), text_config=text, vision_config=VISION,
        tie_word_embeddings=text.tie_word_embeddings,
    )  # fmt: skip
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=False)  # with its experts stacked
    keys, tensors = read_folder(tmp_path)
    assert {name.split(".")[1] for name in tensors} >= {"visual", "language_model"}
    assert load_models(EngineArgs(tmp_path)).head is None
    with refused("holds no MTP layers", "'mtp.fc.'"):
        eaglejax.load_head(tmp_path, eaglejax.load_target(tmp_path))

    stored = read_folder(reference(case).head_folder)[1]
    drafter = {name: x for name, x in stored.items() if name.startswith("mtp.")}
    pair = load_models(EngineArgs(write_folder(tmp_path, keys, tensors | drafter), dtype="float32"))
    np.testing.assert_allclose(logits_of(pair.target), reference_logits(model), atol=2e-4)
    assert_same(pair.head, reference(case).head)


def test_several_mtp_layers_share_their_input_projection(reference, tmp_path):
    case = reference("qwen3.5-moe")
    keys, tensors = read_folder(case.head_folder)
    first = {name: x for name, x in tensors.items() if name.startswith("mtp.layers.0.")}
    second = {name.replace(".0.", ".1.", 1): -x for name, x in first.items()}
    write_folder(tmp_path, keys | {"mtp_num_hidden_layers": 2}, tensors | second)
    one, two = eaglejax.load_head(tmp_path, case.target).layers
    np.testing.assert_array_equal(two.eh_proj.weight[...], tensors["mtp.fc.weight"])
    np.testing.assert_array_equal(two.mlp.gate.weight[...], -one.mlp.gate.weight[...])


@pytest.mark.parametrize("name", ["in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight"])
def test_a_missing_or_misshapen_tensor_is_named_as_it_is_stored(reference, name, tmp_path):
    keys, tensors = read_folder(reference("qwen3.5-moe").target_folder)
    name = MODULE + name
    for cause, others in {"is missing": {}, "has shape": {name: tensors[name][1:]}}.items():
        with refused(name.removeprefix("model."), cause):
            eaglejax.load_target(write_folder(tmp_path, keys, without(tensors, name) | others))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"linear_num_value_heads": 24}, "24 linear value heads cannot share 16"),
        ({"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
        ({"layer_types": ["full_attention"]}, "describes 1 layers, not 32"),
        ({"hidden_act": "gelu_new"}, "silu"),
        ({"output_gate_type": "sigmoid"}, "sigmoid"),
        ({"kv_lora_rank": 8}, "latent attention"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, cause):
    with refused(cause):
        target_config({"model_type": "qwen3_5_text"} | keys)


def test_a_saved_target_loads_as_it_was(reference, tmp_path):
    eaglejax.save(target := reference("qwen3.5-moe").target, tmp_path)
    assert_same(eaglejax.load_target(tmp_path, "float32"), target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_the_gradient_of_a_score_matches_over_two_chunks(case, tmp_path):
    """A checkpoint of Transformers' gradients puts their rows in our order."""
    model, tokens = random_model(case), np.concatenate([TOKENS, TOKENS[::-1]], axis=1)
    model.save_pretrained(tmp_path / "model")
    logprobs = reference_logits(model.requires_grad_(True), tokens)[:, :-1].log_softmax(-1)
    logprobs.gather(-1, torch.tensor(tokens[:, 1:, None])).mean().backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(tmp_path / "gradient")
    gradient = jax.jit(jax.grad(lambda x: eaglejax.score(x, tokens, [96, 96])[:, 1:].mean()))
    target, expected = (eaglejax.load_target(tmp_path / name) for name in ("model", "gradient"))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), gradient(target), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", RECURRENT_CASES)
def test_block_fp8_stays_packed_though_its_rows_move(case, tmp_path):
    folder, model = write_quantised(tmp_path, BLOCK_FP8, case)
    target = eaglejax.load_target(folder, "float32")
    matrices = [
        x for name, x in weights_of(target).items() if "linear_attn" in name and x.ndim == 2
    ]
    assert [type(matrix) for matrix in matrices] == [QuantisedWeight] * 5
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_arithmetic_errs_no_more_than_in_transformers(dtype, tmp_path):
    (model := random_model("qwen3.5")).save_pretrained(tmp_path)
    out = decode(eaglejax.load_target(tmp_path, dtype), None)
    text = np.concatenate([PROMPTS[0], out.tokens[0]])

    def logprobs(model):
        logits = reference_logits(model, text[None])[0, -NEW - 1 : -1].float()
        return logits.log_softmax(-1).numpy()[range(NEW), text[-NEW:]]

    exact, theirs = logprobs(model), logprobs(model.to(getattr(torch, dtype)))
    assert np.abs(out.logprobs[0] - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


@pytest.mark.exhaustive
def test_int8_in_the_engine_rounds_the_matrices_but_not_the_convolution(reference):
    folder, prompt = reference("qwen3.5").target_folder, PROMPTS[0].tolist()
    target = eaglejax.load_target(folder, "float32", quantization="int8")
    layer = target.layers[0].linear_attn
    assert isinstance(layer.in_proj.weight.get_value(), QuantisedWeight)
    assert not isinstance(layer.dynamics.taps.get_value(), QuantisedWeight)
    llm = eaglejax.LLM(folder, dtype="float32", quantization="int8", max_num_batched_tokens=8)
    params = eaglejax.SamplingParams(temperature=0, max_tokens=NEW)
    found = llm.generate([{"prompt_token_ids": prompt}], params)[0].outputs[0].token_ids
    assert found == oracle.decode(target, prompt, params, likely=found)


@pytest.mark.exhaustive
def test_an_adapter_is_merged_before_the_rows_move(tmp_path):
    (model := random_model("qwen3-next")).save_pretrained(base := tmp_path / "base")
    adapter = factors(f"{MODULE}in_proj_qkvz", tensors=read_folder(base)[1])
    down, up = adapter.values()
    model.get_submodule(f"{MODULE}in_proj_qkvz").weight += torch.tensor(3 * up @ down)
    target = eaglejax.load_target(write_adapter(tmp_path / "adapter", base, adapter), "float32")
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=5e-4)


def test_a_corpus_row_that_goes_back_in_its_text_starts_its_state_again():
    target = tiny_pair(RECURRENT)[0]
    recorder, first = Recorder(target, (1,), rows=16, capacity=16), TOKENS[0, :8].tolist()
    for prompt in (first, [*first[:5], 1, 2]):
        recorder.start(0, 0, TurnRequest(prompt, max_tokens=2, temperature=0.0), Random(0))
        while not recorder.is_finished(0):
            recorder.step()
    found = recorder.conversation(0)
    expected = jax.jit(lambda x: x.states(found.tokens[None]).features((1,)))(target)
    np.testing.assert_allclose(np.float32(found.features[:-1]), expected[0, :-1], 0.01, 1e-3)


@pytest.mark.exhaustive
def test_generate_matches_with_all_rows_states_batched_as_on_an_accelerator(reference, monkeypatch):
    monkeypatch.setattr("eaglejax.decode.setup.CPU", replace(CPU, batches_states=True))
    case = reference("qwen3.5")
    assert_decoded_as(case.their_target, decode(case.target, case.head), "tree")
