"""Random heads as each trainer would write them: a config and raw tensors."""

import numpy as np

from tests.models.folders import LAYER_KEYS, VOCAB, WIDTH, layer_shapes, random_tensors

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
DRAFT_IDS = np.sort(np.random.default_rng(0).permutation(VOCAB)[:24])
VOCABULARY = {"d2t": DRAFT_IDS - np.arange(24), "t2d": np.isin(np.arange(VOCAB), DRAFT_IDS)}


def eagle3_tensors(prefix="midlayer", width=WIDTH, states=3, reduced=True, extra=()):
    shapes = {
        "fc.weight": (width, states * WIDTH),
        **layer_shapes(prefix, width, 2 * width),
        f"{prefix}.hidden_norm.weight": (width,),
        "norm.weight": (width,),
        "lm_head.weight": (len(DRAFT_IDS) if reduced else VOCAB, width),
    }
    return random_tensors(shapes | dict(extra), seed=1) | (VOCABULARY if reduced else {})


def eagle1_tensors(prefix="layers.0", fc="fc", extra=()):
    shapes = {f"{fc}.weight": (WIDTH, 2 * WIDTH), **layer_shapes(prefix)}
    del shapes[f"{prefix}.input_layernorm.weight"]
    tensors = random_tensors(shapes | dict(extra), seed=1)
    tensors[f"{fc}.weight"] /= 4  # with no norm on the way, the state would grow at every step
    return tensors


def biases(shapes, part):
    """A bias for each matrix in `shapes` whose name holds `part`."""
    return {
        name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items() if part in name
    }


def flat(architecture, **keys):
    return {**LAYER_KEYS, "architectures": [architecture], "num_hidden_layers": 1, **keys}


def original(**keys):
    return flat("LlamaForCausalLM", **{"draft_vocab_size": 24} | keys)


def specforge(**keys):
    return flat("LlamaForCausalLMEagle3", **{"draft_vocab_size": 24} | keys)


def angelslim(**keys):
    return flat("Eagle3LlamaForCausalLM", **{"draft_vocab_size": 24} | keys)


def deepspec(**keys):
    stated = {"target_layer_ids": [1, 4, 6], "step_loss_decay": 0.8, "draft_vocab_size": 24}
    return flat("Qwen3Eagle3Model", **stated | keys)


def modelopt(eagle_config=(), **keys):
    nested = {
        "use_aux_hidden_state": True,
        "use_input_layernorm_in_first_layer": True,
        "use_last_layernorm": True,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 1,
    }
    return specforge(eagle_config=nested | dict(eagle_config), **keys)


def speculators(layer=(), **keys):
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {"verifier": {"name_or_path": "some/target"}},
        "transformer_layer_config": LAYER_KEYS | dict(layer),
        "draft_vocab_size": 24,
        "target_hidden_size": None,
        "norm_before_residual": False,
    } | keys


def old_speculators(**keys):
    eagle = {"architectures": ["EagleSpeculator"], "speculators_model_type": "eagle"}
    return speculators(draft_vocab_size=None, **eagle | keys)
