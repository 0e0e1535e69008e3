"""Tiny targets with MTP drafters. Transformers writes their folders, and gives their logits."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import eaglejax
from tests.models.folders import random_tensors, write_folder
from tests.models.references import (
    FULL,
    OWN_DRAFTERS,
    SHAPE,
    SLIDING,
    VOCAB,
    WINDOW,
    randomised,
    reference_config,
    torch,
    transformers,
)

WIDTH = SHAPE["hidden_size"]


@dataclass
class Reference:
    target_folder: Path
    head_folder: Path
    their_target: Any
    their_head: Any

    @cached_property
    def target(self):
        return eaglejax.load_target(self.target_folder, "float32")

    @cached_property
    def head(self):
        return eaglejax.load_head(self.head_folder, self.target)

    def _read(self, text, **options):
        """The target's pass over all but the last token."""
        return self.their_target(torch.tensor([text[:-1]]), output_hidden_states=True, **options)


class Glm(Reference):
    @classmethod
    def write(cls, folder, layers):
        """A target of one layer. Its MTP layers begin as the later layers of a deeper one."""
        config = reference_config("glm")
        config.num_hidden_layers, config.num_nextn_predict_layers = 1 + layers, layers
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        extras = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (WIDTH,))
        extras |= dict.fromkeys(("embed_tokens", "shared_head.head"), (VOCAB, WIDTH))
        shapes = {
            f"model.layers.{1 + index}.{name}.weight": shape
            for index in range(layers)
            for name, shape in (extras | {"eh_proj": (WIDTH, 2 * WIDTH)}).items()
        }
        keys, tensors = read_folder(folder)
        write_folder(folder, keys | {"num_hidden_layers": 1}, tensors | random_tensors(shapes))

        target = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.[1-9].*"]  # where it looks
        head = transformers.modeling_layers.MtpModel.from_pretrained(target)
        return cls(folder, folder, target, head.eval().requires_grad_(False))

    def drafting(self, text):
        """The logits after a path. Past the last layer, the first reads the last one's state."""
        true_states, count = self._read(text).hidden_states[-1], len(self.their_head.layers)

        def logits(path):
            states = true_states
            for depth in range(len(path) + 1):
                tokens, hidden = torch.tensor([text + path[:depth]]), states
                for index in range(depth % count + 1):
                    positions = torch.arange(index + 1, tokens.shape[1])[None]
                    hidden = self.their_head.forward_layer(
                        index, hidden[:, : positions.shape[1]], positions, None,
                        input_ids=tokens[:, index + 1 :],
                    )  # fmt: skip
                states = torch.cat([states, hidden[:, -1:]], dim=1)
            return self.their_target.lm_head(states[0, -1]).double().numpy()

        return logits

    def their_chain(self, text):
        """The logits of a greedy chain from Transformers' own drafting loop."""
        generator = transformers.generation.candidate_generator.MTPCandidateGenerator(
            self.their_target, transformers.GenerationConfig(), {}
        )
        arguments = {"position_ids": torch.arange(len(text))[None]}
        found = generator.get_candidates(
            torch.tensor([text]), arguments, self._read(text), False, 0
        )
        return found[1][0].detach().numpy()


class OneMore(Glm):
    """A target of two layers, and one MTP layer that begins as the third of a deeper one."""

    @classmethod
    def write(cls, folder, case):
        config, is_qwen = reference_config(case), "qwen" in case
        config.num_hidden_layers = 3
        lists = {"layer_types": FULL, "mlp_layer_types": "sparse"}
        lists = {key: kind for key, kind in lists.items() if getattr(config, key, None)}
        for key, kind in lists.items():
            getattr(config, key).append(kind)
        randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        keys, tensors = read_folder(folder)
        keys |= {key: keys[key][:2] for key in lists} | {"num_hidden_layers": 2}
        names = "enorm", "hnorm", "shared_head.norm", "eh_proj"
        prefix = "model.layers.2."
        if is_qwen:
            tensors = {name.replace(prefix, "mtp.layers.0."): x for name, x in tensors.items()}
            names, prefix = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"), "mtp."
        shapes = zip(names, [(WIDTH,)] * 3 + [(WIDTH, 2 * WIDTH)], strict=True)
        extras = random_tensors({f"{prefix}{name}.weight": shape for name, shape in shapes})
        write_folder(folder, keys, tensors | extras)

        target = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        target.config.num_mtp_layers = 1
        for key, kind in lists.items():
            setattr(target.config, f"mtp_{key}", [kind])
        if not is_qwen:
            target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
        head = transformers.modeling_layers.MtpModel.from_pretrained(target)
        return cls(folder, folder, target, head.eval().requires_grad_(False))


class Gemma(Reference):
    @classmethod
    def write(cls, folder, clustered):
        """The assistant reads the KV of the target's layers 2 and 1, and not that of layer 0."""
        config = reference_config("gemma4-shared")
        target = randomised(transformers.AutoModelForCausalLM.from_config(config))
        text = SHAPE | {"hidden_size": 16, "num_attention_heads": 2, "model_type": "gemma4_text"}
        text |= {"head_dim": 8, "global_head_dim": 16, "sliding_window": WINDOW}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        head = transformers.Gemma4AssistantForCausalLM(
            transformers.Gemma4AssistantConfig(
                text_config=text | {"layer_types": [SLIDING, FULL]},
                backbone_hidden_size=WIDTH,
                use_ordered_embeddings=clustered,
                num_centroids=8,
                centroid_intermediate_top_k=3,
                tie_word_embeddings=clustered,
            )
        )
        randomised(head)
        if clustered:
            head.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))
        target.save_pretrained(folder / "target")
        head.save_pretrained(folder / "head")
        return cls(folder / "target", folder / "head", target, head)

    def drafting(self, text):
        """The logits after a path: minus infinity outside the chosen clusters."""
        read = self._read(text, return_shared_kv_states=True)

        def logits(path):
            state = read.hidden_states[-1][:, -1:]
            for token in text[-1:] + path:
                embedded = self.their_target.get_input_embeddings()(torch.tensor([[token]]))
                out = self.their_head(
                    inputs_embeds=torch.cat([embedded, state], dim=-1),
                    position_ids=torch.tensor([[len(text) - 1]]),
                    shared_kv_states=read.shared_kv_states,
                )
                state = out.last_hidden_state
            return self._unmasked(out.logits[0, 0].double().numpy())

        return logits

    def their_chain(self, text):
        self.their_head.generation_config.num_assistant_tokens = 3
        generators = transformers.generation.candidate_generator
        generator = generators.SinglePositionMultiTokenCandidateGenerator(
            self.their_head,
            self.their_target.get_input_embeddings(),
            transformers.GenerationConfig(max_length=100),
        )
        read = self._read(text, return_shared_kv_states=True)
        found = generator.get_candidates(torch.tensor([text]), {}, read, False, 0)
        return self._unmasked(found[1][0].numpy())

    def _unmasked(self, logits):
        if self.their_head.masked_embedding is None:
            return logits
        return np.where(logits > logits.min(-1, keepdims=True), logits, -np.inf)


CASES = {
    "one-layer": (Glm, 1),
    "three-layers": (Glm, 3),
    **{case: (OneMore, case) for case in OWN_DRAFTERS},
    "assistant": (Gemma, False),
    "clustered": (Gemma, True),
}


def read_folder(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
