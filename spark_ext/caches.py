"""The local folder for files that ndspark can make again, such as exported models."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return `$NDSPARK_CACHE`, or else the folder `ndspark` in the user's cache folder."""
    folder = os.environ.get("NDSPARK_CACHE")
    if not folder:
        user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = f"{user_cache}/ndspark"
    return Path(folder).expanduser().absolute()
