"""What each layout can say of a head, such that the engines that read it run the same head."""

from eaglejax.draft.kinds import TrainableConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig
from eaglejax.train.methods import recipe_of

LAYOUTS = ("speculators", "specforge", "eaglejax")  # "auto" takes the first that fits


def choose_layout(asked: str, head: TrainableConfig, target: TargetConfig) -> str:
    if asked == "auto":
        return next(name for name in LAYOUTS if not _misfits(name, head, target))
    if misfits := _misfits(asked, head, target):
        raise EaglejaxError(
            f"the {asked} layout cannot hold a head with {' or '.join(misfits)}: leave out --layout"
        )
    return asked


def _misfits(layout: str, head: TrainableConfig, target: TargetConfig) -> list[str]:
    return [] if layout == "eaglejax" else list(recipe_of(head).misfits(layout, head, target))
