"""Latent attention on one device, against Transformers' expanded form."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import eaglejax
from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.weights import named_variables
from eaglejax.decode import weight_format
from eaglejax.models.attention import attend_causally
from eaglejax.models.decoder import rotations
from eaglejax.models.mla import LatentAttention
from eaglejax.models.target import Target
from eaglejax.ops.matmul.per_head import SplitRows
from eaglejax.quantised import QuantisedWeight
from tests.checkpoint.test_lora import factors, write_adapter
from tests.models.folders import assert_same
from tests.models.latent_cases import BLOCK_FP8, LATENT_CASES, write_quantised
from tests.models.references import (
    NEW,
    PROMPTS,
    TOKENS,
    TREE,
    assert_decoded_as,
    decode,
    random_model,
    reference_config,
    reference_logits,
    torch,
)
from tests.quantised.packers import compressed, unpacked, weights_of
from tests.tiny import tiny_head

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)
logits_of = partial(jax.jit(Target.__call__), token_ids=TOKENS)
DENSE = "deepseek-one-query-projection"  # no experts, so the quickest to compile
LAYER = target_config(reference_config("deepseek").to_dict()).layers[0]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    @cache
    def load(case):
        model, folder = random_model(case), tmp_path_factory.mktemp(case)
        model.save_pretrained(folder)
        return model, eaglejax.load_target(folder, "float32"), folder

    return load


def assert_engine_matches(model, folder, speculation, dtype="float32", prepare=id, **options):
    prompt, params = PROMPTS[0].tolist(), eaglejax.SamplingParams(temperature=0, max_tokens=NEW)
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 8, "block_size": 4}
    with eaglejax.LLM(folder, speculation, dtype, **options) as llm:
        prepare(llm)
        tokens = list(llm.generate([{"prompt_token_ids": prompt}], params)[0].outputs[0].token_ids)
    expected = reference_logits(model, [prompt + tokens])[0, -NEW - 1 : -1].argmax(-1)
    assert tokens == expected.tolist()


@pytest.mark.parametrize(
    ("case", "way"),
    [
        (case, way) if (case, way) == (DENSE, "tree") else exhaustive(case, way)
        for case in LATENT_CASES
        for way in ("plain", "tree")
    ],
)
def test_decoding_matches(case, way, loaded):
    model, target, _ = loaded(case)
    assert_decoded_as(model, decode(target, tiny_head(target) if way == "tree" else None), way)


@pytest.mark.parametrize("case", [x if x == DENSE else exhaustive(x) for x in LATENT_CASES])
def test_the_gradient_of_a_score_matches(case, loaded):
    target, model = loaded(case)[1], random_model(case).requires_grad_(True)
    logprobs = reference_logits(model)[:, :-1].log_softmax(-1)
    logprobs.gather(-1, torch.tensor(TOKENS[:, 1:, None])).mean().backward()
    gradient = jax.jit(jax.grad(lambda x: eaglejax.score(x, TOKENS, [48, 48])[:, 1:].mean()))
    ours = named_variables(gradient(target))
    for name, weight in model.named_parameters():
        found = ours[name.removeprefix("model.")][...]
        np.testing.assert_allclose(found, weight.grad, atol=1e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("case", [x if x == "deepseek" else exhaustive(x) for x in LATENT_CASES])
def test_a_saved_target_loads_as_it_was(case, loaded, tmp_path):
    eaglejax.save(target := loaded(case)[1], tmp_path)
    assert_same(eaglejax.load_target(tmp_path, "float32"), target)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bit_arithmetic_stays_close(dtype, tolerance, loaded):
    model, _, folder = loaded(DENSE)  # with no router to flip
    target = eaglejax.load_target(folder, dtype)
    assert np.abs(logits_of(target) - reference_logits(model).numpy()).mean() < tolerance / 4
    out = decode(target, None)
    text = np.concatenate([PROMPTS[0], out.tokens[0]])
    expected = reference_logits(model, text[None])[0, -NEW - 1 : -1].log_softmax(-1).numpy()
    np.testing.assert_allclose(out.logprobs[0], expected[range(NEW), text[-NEW:]], atol=tolerance)


@pytest.mark.cpu_only
@pytest.mark.parametrize("backend", ["tpu", exhaustive("gpu")])
def test_an_accelerators_engine_decodes_and_takes_new_weights(backend, tmp_path, monkeypatch):
    """With its kernel, a TPU's padded rows, and the quantised `kv_b_proj` cut at load."""
    monkeypatch.setattr(weight_format, "_splits_expansions", lambda *_: True)
    pad_rows_for = LatentAttention.pad_rows_for
    monkeypatch.setattr(LatentAttention, "pad_rows_for", lambda x, _: pad_rows_for(x, backend))
    folder, model = write_quantised(tmp_path, case=DENSE)

    def update(llm):
        target = llm._loaded.target
        assert target.kv_specs[0].head_size == {"tpu": 128, "gpu": 24}[backend]
        assert isinstance(target.layers[0].self_attn.kv_b_proj.weight[...], SplitRows)
        new = eaglejax.load_target(folder, "float32")
        matrix = new.layers[0].self_attn.kv_b_proj.weight
        matrix.set_value(replace(matrix[...], scales=-matrix[...].scales))
        model.model.layers[0].self_attn.kv_b_proj.weight *= -1
        llm.update_weights(target=new)

    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    assert_engine_matches(model, folder, speculation, prepare=update, attention_backend=backend)


def test_a_draft_layer_says_so_and_extends_without_its_queries():
    layers = [LatentAttention(LAYER, 48, "float32", x, nnx.Rngs(0)) for x in (True, False)]
    assert layers[0].kv_spec == replace(layers[1].kv_spec, is_draft=True) != layers[1].kv_spec

    def extend(layer, x):
        return layer(x, rotations([LAYER], jnp.arange(3))[0], attend_causally, None)[1]

    kept = jax.jit(extend).lower(layers[0], np.ones((1, 3, 48), "f4")).compile().input_shardings
    matrices = [name for name, x in weights_of(kept[0][0]).items() if x and "_proj" in name]
    assert matrices == ["kv_a_proj_with_mqa.weight"]
    assert layers[0].kv_weights() == (layers[0].kv_a_proj_with_mqa,)


@pytest.mark.parametrize("row", [0, exhaustive(-1)], ids=["latent", "rotated key"])
def test_an_overflow_spoils_only_the_tokens_that_see_it(row):
    layer = LatentAttention(LAYER, 48, "float32", False, nnx.Rngs(0))
    matrix = layer.kv_a_proj_with_mqa.weight
    matrix.set_value(matrix[...].at[row, 0].set(1e38))
    x = np.float32(np.random.default_rng(0).normal(size=(2, 5, 48)))
    x[1], x[..., 0] = x[0], 0
    x[1, 3, 0] = 10

    @jax.jit
    def run(layer):
        return layer(x, rotations([LAYER], jnp.arange(5))[0], attend_causally, None)

    out, (keys, values) = run(layer)
    np.testing.assert_allclose(out[1, :3], out[0, :3], atol=1e-6, equal_nan=False)
    assert np.isnan(out[1, 3:]).all()
    np.testing.assert_array_equal(keys[..., :16], values)  # a pool keeps only the keys


@pytest.mark.exhaustive
def test_an_adapter_is_merged_into_every_latent_projection(loaded, tmp_path):
    model, folder = random_model("deepseek"), loaded("deepseek")[2]
    tensors, adapter = load_file(folder / "model.safetensors"), {}
    for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"):
        module = f"model.layers.0.self_attn.{name}"
        down, up = (own := factors(module, tensors=tensors)).values()
        model.get_submodule(module).weight += torch.tensor(3 * up @ down)
        adapter |= own
    target = eaglejax.load_target(write_adapter(tmp_path, folder, adapter), "float32")
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=5e-4)


@pytest.mark.parametrize(
    "form", [BLOCK_FP8, exhaustive(compressed("pack", 4, "group", 4, False, "group"))]
)
def test_a_quantised_checkpoint_stays_packed(form, tmp_path):
    folder, model = write_quantised(tmp_path, form)
    target = eaglejax.load_target(folder, "float32")
    matrices = [weight for name, weight in weights_of(target).items() if "_proj" in name]
    assert [type(weight) for weight in matrices] == [QuantisedWeight] * 18
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=2e-4)


@pytest.mark.exhaustive
def test_int8_gives_the_logits_of_its_rounded_weights(loaded):
    target = eaglejax.load_target(loaded("glm-flash")[2], "float32", quantization="int8")
    model, weights = random_model("glm-flash"), weights_of(target)
    assert isinstance(weights["layers.0.self_attn.kv_b_proj.weight"], QuantisedWeight)
    for name, weight in model.named_parameters():
        weight.copy_(torch.tensor(unpacked(weights[name.removeprefix("model.")])))
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=2e-4)


@pytest.mark.exhaustive
def test_the_engine_decodes_block_fp8(tmp_path):
    folder, model = write_quantised(tmp_path)
    assert_engine_matches(model, folder, {"method": "ngram", "num_speculative_tokens": 2})


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.cpu_only
def test_the_engine_decodes_bfloat16_weights_beside_their_panels(backend, tmp_path):
    model = random_model("glm-flash")
    for weight in model.state_dict().values():
        weight.copy_(weight.bfloat16())
    random_model("glm-flash").bfloat16().save_pretrained(tmp_path)
    eaglejax.save(tiny_head(eaglejax.load_target(tmp_path)), tmp_path / "head")
    speculation = TREE | {"model": tmp_path / "head"}
    assert_engine_matches(model, tmp_path, speculation, "auto", attention_backend=backend)
