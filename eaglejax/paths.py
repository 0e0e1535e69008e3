"""Where eaglejax keeps what it caches."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`EAGLEJAX_CACHE_DIR`, else the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("EAGLEJAX_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "eaglejax"


def private_folder(folder: Path) -> Path:
    """Make it if need be. No other user may write to it, since we run what we find there."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.stat()
    if os.name != "posix" or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder
