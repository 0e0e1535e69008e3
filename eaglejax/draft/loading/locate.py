"""Finding a target's bundled head, and the target that a head's config names."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig
from eaglejax.utils.json_config import JsonConfig

BUNDLED = Path(__file__).parents[1] / "bundled"
# Where `train` keeps the path of a local target, which must stay out of what is uploaded.
LOCAL_TARGET_FILE = Path("work", "target.txt")


def bundled_head(target: TargetConfig) -> Path | None:
    """Return the folder of this package's head for targets of that shape, if it has one."""
    shape = {
        "target_hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "target_num_hidden_layers": len(target.layers),
    }
    for path in sorted(BUNDLED.glob("*/config.json")):
        config = JsonConfig.read(path)
        if all(config.values.get(key) == size for key, size in shape.items()):
            return path.parent
    return None


def bundled_folder(target: TargetConfig) -> Path:
    """Like `bundled_head`, but raise if there is none."""
    if (folder := bundled_head(target)) is not None:
        return folder
    other = "for its MTP layers, name its own checkpoint" if target.mtp_layers else None
    raise EaglejaxError(
        f"no head is bundled for this target (width {target.hidden_size}, vocabulary "
        f"{target.vocab_size}, {len(target.layers)} layers): "
        f"{other or 'name one, or run `eaglejax train`'}"
    )


def default_head(
    target: TargetConfig, method: str | None, has_mtp: Callable[[], bool]
) -> Literal["bundled", "mtp"] | None:
    """Choose a target's head when the user names none. None leaves only n-gram lookup."""
    if method in ("eagle", "eagle3") or (method is None and bundled_head(target)):
        return "bundled"
    return "mtp" if has_mtp() else None


def named_target(folder: Path) -> str | None:
    """Return the Hub name or folder of a speculators head's target, or None for other folders."""
    config = JsonConfig.read_optional(folder / "config.json")
    verifier = config.section("speculators_config").section("verifier")
    if not (name := verifier.text("name_or_path", "")):
        private = folder / LOCAL_TARGET_FILE
        return os.fsdecode(private.read_bytes()) if verifier.values and private.is_file() else None
    # Trainers record the path as it was typed, which is usually relative to one of these.
    for base in (folder, folder / ".."):
        if os.path.isdir(base / name):
            return str((base / name).resolve())
    return name
