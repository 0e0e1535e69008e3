"""Random heads that draft in one pass, as each trainer would write them."""

from tests.draft.head_folders import VOCABULARY, eagle3_tensors, flat, speculators
from tests.models.folders import VOCAB, WIDTH, layer_shapes, random_tensors

MASK, RANK = VOCAB - 1, 6
SLIDING, FULL = "sliding_attention", "full_attention"

TABLES = {"embed_tokens.weight": (VOCAB, WIDTH), "lm_head.weight": (VOCAB, WIDTH)}
SELECTOR = {
    "candidate_selector.predecessor_codebook": (VOCAB, RANK),
    "candidate_selector.successor_codebook": (VOCAB, RANK),
    "candidate_selector.hidden_projection.weight": (RANK, WIDTH),
}
DFLASH2_KEYS = {
    "conv_kernel_size": 3,
    "conv_group_size": 8,
    "selector_rank": RANK,
    "selector_top_k": 5,
}


def markov(drafted=VOCAB):
    return {
        "markov_head.markov_w1.weight": (VOCAB, RANK),
        "markov_head.markov_w2.weight": (drafted, RANK),
    }


def convolutions(layers):
    shapes = {"base_kernel": (2, 3, WIDTH), "kernel_projection.weight": (2 * 3 * WIDTH // 8, WIDTH)}
    return {
        f"layers.{index}.{branch}_conv.{name}": shape
        for index in range(layers)
        for branch in ("attention", "mlp")
        for name, shape in shapes.items()
    }


def block_tensors(layers=2, states=2, reduced=False, extra=()):
    shapes = {"fc.weight": (WIDTH, states * WIDTH), "hidden_norm.weight": (WIDTH,)}
    shapes |= {"norm.weight": (WIDTH,)} | ({"lm_head.weight": (24, WIDTH)} if reduced else {})
    for index in range(layers):
        shapes |= layer_shapes(f"layers.{index}")
        shapes |= {f"layers.{index}.self_attn.{name}_norm.weight": (8,) for name in "qk"}
    return random_tensors(shapes | dict(extra), seed=2) | (VOCABULARY if reduced else {})


def z_lab(own=(), **keys):
    section = {"mask_token_id": MASK, "target_layer_ids": [0, 1]} | dict(own)
    stated = {"num_hidden_layers": 2, "block_size": 5, "dflash_config": section}
    return flat("DFlashDraftModel", **stated | keys)


def deepspec(**keys):
    stated = {"num_hidden_layers": 2, "block_size": 4, "mask_token_id": MASK}
    return flat("Qwen3DSparkModel", **stated | {"target_layer_ids": [0, 1]} | keys)


def speculators_block(kind, layer=(), **keys):
    stated = {
        "architectures": ["DraftModel"],
        "speculators_model_type": kind,
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 5,
        "mask_token_id": MASK,
        "draft_vocab_size": VOCAB,
    }
    return speculators({"num_hidden_layers": 2} | dict(layer), **stated | keys)


def parallel_eagle_tensors(prefix="midlayer", mask_shape=(1, 3 * WIDTH), extra=()):
    return eagle3_tensors(prefix, extra={"mask_hidden": mask_shape} | dict(extra))
