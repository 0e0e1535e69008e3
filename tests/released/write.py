"""Write `files.tar.gz` with commit 761a4f0, which is release 0.1.0.

    mkdir RELEASE && git archive 761a4f0 | tar x -C RELEASE
    PYTHONPATH=RELEASE python tests/released/write.py

The private names below are that commit's: do not rename them along with the package's.
"""

# ruff: noqa: I001 (ruff takes modules that have since moved for third-party ones)
import json
import shutil
import tarfile
import tempfile
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import jax
import numpy as np
import observe
from flax import nnx
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import eaglejax
from eaglejax.cli.main import run
from eaglejax.draft.assistant_head import AssistantConfig
from eaglejax.draft.block_head import BlockConfig
from eaglejax.draft.head import HeadConfig
from eaglejax.draft.kinds import build_head
from eaglejax.draft.mtp_head import MtpConfig
from eaglejax.models.config import (
    FINAL_STATE,
    ExpertsConfig,
    LatentConfig,
    LayerConfig,
    RecurrentConfig,
    TargetConfig,
)
from eaglejax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from eaglejax.models.target import Target
from eaglejax.train.checkpoints import Checkpoints

HERE = Path(__file__).resolve().parent
VOCAB, WIDTH, END = 40, 32, 1
LAYER = LayerConfig(WIDTH, 16, 2, 1, 8, 1e-6, Rope(100.0))
SANDWICH = replace(LAYER, sandwich=True, qk_norm=True, activation="gelu_tanh", output_scalar=True)
GEMMA = replace(SANDWICH, value_norm=True, layer_input_size=4, window=6, score_scale=0.5)

# Between them, these have every config class and every kind of layer.
TARGETS = {
    "llama": TargetConfig((LAYER,), VOCAB, 96, False, (END,)),
    "hybrid": TargetConfig(
        (
            replace(
                LAYER,
                rope=Rope(100.0, YarnScaling(4.0, 32, 8.0, 2.0, False), amplitude=1.1),
                latent=LatentConfig(16, 12, 6, 10, interleaved=True),
                experts=ExpertsConfig(
                    4, 2, 8, 8, sigmoid=True, scale=2.5, groups=2, chosen_groups=1
                ),
            ),
            replace(
                LAYER,
                recurrent=RecurrentConfig(1, 2, 8, 6, taps=4),
                experts=ExpertsConfig(3, 2, 8, 8, gates_shared=True, normalise=False),
                norm_offset=1.0,
            ),
            replace(
                LAYER,
                rope=Rope(100.0, Llama3Scaling(8.0, 32, 1.0, 4.0), paired_share=0.5),
                qkv_bias=True,
                output_bias=True,
                mlp_bias=True,
                gates_output=True,
            ),
        ),
        VOCAB,
        96,
        False,
        mtp_layers=1,
    ),
    "gemma": TargetConfig(
        (
            replace(
                GEMMA,
                rope=Rope(100.0, LinearScaling(2.0), turning_share=0.5),
                keys_as_values=True,
                experts=ExpertsConfig(3, 2, 8),
            ),
            replace(GEMMA, shares_kv=True),
        ),
        VOCAB,
        96,
        True,
        embedding_scale=WIDTH**0.5,
        logit_cap=5.0,
        layer_input_vocab_size=VOCAB,
    ),
}

SIZES = {"target_hidden_size": WIDTH, "vocab_size": VOCAB, "draft_vocab_size": VOCAB}
EAGLE3 = HeadConfig("eagle3", (LAYER,), (0, 1), **SIZES)
BLOCK = BlockConfig(
    (replace(LAYER, qk_norm=True),), (False,), (0, 1), **SIZES, block_size=4, mask_token_id=39
)
HEADS = {  # all for "llama"
    "eagle1": replace(
        EAGLE3,
        method="eagle",
        aux_layers=(FINAL_STATE,),
        own_output=False,
        fc_bias=True,
        embedding_norm=True,
        first_layer_norm=True,
        final_norm=False,
    ),
    "eagle3": replace(
        EAGLE3,
        layers=(replace(LAYER, hidden_size=16),),
        draft_vocab_size=24,
        own_embedding=True,
        fc_norm=True,
        norm_before_residual=True,
        norm_output=True,
    ),
    "p-eagle": replace(EAGLE3, norm_before_fc=True, mask_token_id=39, longest_draft=3),
    "dflash": BLOCK,
    "dspark": replace(BLOCK, draft_vocab_size=24, shifted=True, own_output=True, markov_rank=4),
    "dflash2": replace(
        BLOCK,
        layers=(replace(LAYER, qk_norm=True, window=6),),
        causal=(True,),
        fixed_window=True,
        own_embedding=True,
        conv_kernel_size=2,
        conv_group_size=8,
        selector_rank=4,
        selector_top_k=4,
        embedding_scale=2.0,
        logit_scale=1.5,
        logit_cap=5.0,
    ),
    "mtp": MtpConfig((LAYER,), VOCAB),
    "assistant": AssistantConfig(
        (replace(SANDWICH, hidden_size=16, shares_kv=True),), WIDTH, VOCAB, 4, 2
    ),
}

# A corpus's fingerprint differs in kind with `--data`, and a checkpoint's arrays with `--method`.
TRAIN = "train --model llama --dtype float32 --max-length 48 --layout eaglejax"
RUNS = {
    "eagle3-run": f"{TRAIN} --data data.jsonl",
    "dspark-run": f"{TRAIN} --method dspark --corpus-tokens 200",
}
# Each run stops at step 4 of 20, and is resumed with a budget of 8. The learning rate follows the
# budget, so a run that started afresh would end with other weights.
FIRST_BUDGET, STOPPED_AT, SECOND_BUDGET = 20, 4, 8

CONFIG = """\
version: 1
model: llama
revision: main
trust_remote_code: false
speculative_config:
  model: eagle3
  method: eagle3
  parallel_drafting: false
  num_speculative_tokens: 2
  eagle_topk: 2
  num_draft_tokens: 4
  aux_layers: [0, 1]
  enforce_eager: false
  draft_tensor_parallel_size: 1
dtype: float32
max-model-len: 24
max_num_seqs: 1
max_num_batched_tokens: 16
block_size: 8
num_blocks: 8
gpu_memory_utilization: 5e-1
enable_prefix_caching: false
tensor_parallel_size: 1
enforce_eager: false
attention_backend: xla
seed: 7
logprobs_mode: processed_logprobs
quantization: int8
shapes:
  target: {model_type: llama, hidden_size: 32}
  head: {hidden_size: 16}
"""
# Lookup's keys are refused beside a head's stated tree.
LOOKUP_CONFIG = {
    "model": "llama",
    "dtype": "float32",
    "max_model_len": 24,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 16,
    "seed": 8,
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 4,
    },
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def randomised(model, seed):
    """Norms and biases start as ones and zeros, which would hide two arrays changing places."""
    random = np.random.default_rng(seed)

    def perturbed(array):
        if array.dtype != np.float32:  # a draft vocabulary's offsets, or the order of clusters
            is_order = len(array) == VOCAB
            return np.int32(random.permutation(VOCAB) if is_order else np.arange(len(array)) // 2)
        return np.float32(array + random.normal(0, 0.2, array.shape))

    return jax.tree.map(perturbed, model)


def write_tokenizer(folder):
    words = ["<unknown>", "<end>", "<user>", "<assistant>", ".", "?"]
    words += [f"w{index}" for index in range(len(words), VOCAB)]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_lines(name, records):
    Path(name).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def write_targets():
    for seed, (name, config) in enumerate(TARGETS.items()):
        target = randomised(Target(config, nnx.Rngs(seed)), seed)
        if name == "gemma":  # as most checkpoints are
            target = jax.tree.map(lambda array: array.astype(jax.numpy.bfloat16), target)
        eaglejax.save(target, name)
        target = eaglejax.load_target(name, "float32")
        rounded = eaglejax.load_target(name, "float32", quantization="int8")
        seen = {"arrays": observe.digests(target), "int8 arrays": observe.digests(rounded)}
        yield name, seen | {"logits": observe.logits(target).tolist()}
    write_tokenizer(Path("llama"))


def write_heads():
    target = eaglejax.load_target("llama", "float32")
    for seed, (name, config) in enumerate(HEADS.items(), 10):
        eaglejax.save(randomised(build_head(config, nnx.Rngs(seed)), seed), name)
        head = eaglejax.load_head(name, target)
        yield name, {"arrays": observe.digests(head), "trees": observe.draft_trees(target, head)}


def write_runs():
    def text(count):
        return " ".join(f"w{token}" for token in random.integers(6, VOCAB, count))

    def save_and_stop(checkpoints, learner, effort):
        save(checkpoints, learner, effort)
        assert effort.steps == STOPPED_AT
        raise KeyboardInterrupt

    random, save = np.random.default_rng(0), Checkpoints.save
    chat = [{"role": "user", "content": text(4)}, {"role": "assistant", "content": text(9)}]
    shared = [{"from": "human", "value": text(3)}, {"from": "gpt", "value": text(14)}]
    records = [{"prompt": text(4), "completion": text(12)} for _ in range(4)]
    write_lines("data.jsonl", [*records, {"messages": chat}, {"conversations": shared}, text(5)])

    target = eaglejax.load_target("llama", "float32")
    for name, command in RUNS.items():
        with patch.object(Checkpoints, "save", save_and_stop), suppress(KeyboardInterrupt):
            run(f"{command} --output {name} --train-steps {FIRST_BUDGET}".split())
        for stage, steps in (("stopped", STOPPED_AT), ("finished", SECOND_BUDGET)):
            shutil.copytree(name, "copy")
            assert run(f"{command} --output copy --train-steps {steps}".split()) == 0
            head = eaglejax.load_head("copy", target)
            save_file(observe.weights(head), f"{name}-{stage}.safetensors")
            shutil.rmtree("copy")
        yield name, f"{command} --output {name} --train-steps {SECOND_BUDGET}"


def write_configs():
    Path("config.yaml").write_text(CONFIG)
    Path("config.json").write_text(json.dumps(LOOKUP_CONFIG))
    sampling = {"temperature": 1.5, "logprobs": 0, "ignore_eos": True}
    write_lines("prompts.jsonl", [{"prompt_token_ids": observe.TOKENS, **sampling}])
    for name in ("config.yaml", "config.json"):
        command = f"generate --config {name} --prompts prompts.jsonl --output answer.jsonl"
        assert run(command.split()) == 0
        yield name, json.loads(Path("answer.jsonl").read_text())
        Path("answer.jsonl").unlink()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    if Path(eaglejax.__file__).resolve().is_relative_to(HERE.parents[1]):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        expected = {"targets": dict(write_targets()), "heads": dict(write_heads())}
        expected["answers"] = dict(write_configs())
        expected["resume"] = dict(write_runs())
        Path("expected.json").write_text(json.dumps(expected))
        for path in Path().rglob("commit_success.txt"):  # Orbax notes the folder's full path
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        with tarfile.open(HERE / "files.tar.gz", "w:gz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=anonymous)


if __name__ == "__main__":
    main()
