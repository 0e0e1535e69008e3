"""Which target states a head reads.

We number a state by the layer that it *enters*: 0 is the embedding, and L leaves the last of L
layers. Some trainers number it by the layer that it leaves, which is one less.
"""

from collections.abc import Sequence

from eaglejax.checks import check_aux_layers
from eaglejax.draft.dialects import flatten, unwrapped
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import FINAL_STATE
from eaglejax.models.settings import Settings

Layers = tuple[int, ...]

_KEY = "eagle_aux_hidden_state_layer_ids"


def default_layers(depth: int) -> Layers:
    """Every trainer's default, for a target of `depth` layers."""
    return tuple(sorted((2, depth // 2, max(depth - 3, 0))))


def stated_layers(config: Settings, depth: int) -> Layers:
    """The likeliest reading of a config. Engines gather states in layer order, however listed."""
    if by_input := _listed_by_input(config):
        return tuple(sorted(by_input))
    if tapped := _tapped(config):
        return from_hidden_states(tapped, depth)
    by_output = tuple(sorted(_listed_by_output(config)))
    if not by_output:
        return default_layers(depth)
    # Some public heads put input numbers here. No output is numbered L, and defaults start at 1.
    return by_output if depth in by_output or by_output[0] == 2 else _shifted(by_output, 1)


def from_hidden_states(target_layer_ids: Sequence[int], depth: int) -> Layers:
    """Read DFlash's and DeepSpec's `target_layer_ids`, in which i is `hidden_states[i + 1]`.

    So -1 is the embedding, and the last layer's id is the state after the final norm.
    """
    return tuple(FINAL_STATE if layer == depth - 1 else layer + 1 for layer in target_layer_ids)


def is_ambiguous(config: Settings, depth: int) -> bool:
    """Whether heads are known to mean different things by a list like this one."""
    layers = stated_layers(config, depth)
    if _listed_by_input(config):
        return layers[0] == 1  # as a list converted without its shift does
    if _tapped(config):
        return False
    return layers != default_layers(depth) and depth not in _listed_by_output(config)


def other_readings(layers: Layers, depth: int) -> tuple[Layers, ...]:
    """The values of `aux_layers` to try if a head drafts poorly with `layers`."""
    if FINAL_STATE in layers:
        return ()
    candidates = dict.fromkeys([_shifted(layers, 1), _shifted(layers, -1), default_layers(depth)])
    return tuple(
        other
        for other in candidates
        if other != layers and len(other) == len(layers) and 0 <= min(other) <= max(other) <= depth
    )


def overridden(stated: Layers, chosen: Sequence[int] | None) -> Layers:
    """The user's `aux_layers` win."""
    if chosen is None:
        return stated
    if stated == (FINAL_STATE,):
        raise EaglejaxError("this head reads only the target's final state: leave out aux_layers")
    check_aux_layers(chosen)
    return tuple(map(int, chosen))


def _listed_by_input(config: Settings) -> Layers:
    config = unwrapped(config)
    return config.indices(_KEY) or config.indices("aux_hidden_state_layer_ids")


def _tapped(config: Settings) -> Layers:
    return flatten(config).indices("target_layer_ids", least=-1)


def _listed_by_output(config: Settings) -> Layers:
    config = unwrapped(config)
    nested = config.section("eagle_config").indices(_KEY)
    return nested or config.indices("aux_hidden_states_layer_ids")  # AngelSlim's key


def _shifted(layers: Layers, by: int) -> Layers:
    return tuple(layer + by for layer in layers)
