"""The registry of training methods. The rest of the trainer reaches them only through it."""

from collections.abc import Callable
from functools import partial

from eaglejax.draft.block.model import BlockConfig
from eaglejax.draft.eagle.model import HeadConfig
from eaglejax.draft.registry import TrainableConfig
from eaglejax.models.config import TargetConfig
from eaglejax.train.methods import block, eagle
from eaglejax.train.methods.recipe import HeadSizes, Recipe

METHODS: dict[str, Callable[[TargetConfig, str, HeadSizes], TrainableConfig]] = {
    "eagle3": eagle.head_config,
    "dflash": partial(block.head_config, markov_rank=0),
    "dspark": partial(block.head_config, markov_rank=block.MARKOV_RANK),
}
DEFAULT_METHOD = "eagle3"
_RECIPES = {HeadConfig: eagle.RECIPE, BlockConfig: block.RECIPE}


def recipe_of(config: TrainableConfig) -> Recipe:
    return _RECIPES[type(config)]
