"""Copies of the files that a patch is rewriting, in case the daemon is killed in the middle.

They go in the state folder. Beside the files, they would need a folder that can be written, wake
file watchers, and escape any rule that names the file.
"""

import logging
import os
import shutil
import tempfile

from corral import paths

log = logging.getLogger(__name__)

_UNFINISHED = ".unfinished"
_NAME_BYTES = 240


def save(contents: dict[str, bytes]) -> str | None:
    """A new folder, with each file named after its path. None if that cannot be made.

    A confined daemon has no state folder, and a user whose disk is full must still be able to edit.
    """
    folder = None
    try:
        os.makedirs(paths.state_folder(), 0o700, exist_ok=True)
        folder = tempfile.mkdtemp(_UNFINISHED, "patch-", paths.state_folder())
        for number, (path, data) in enumerate(contents.items(), 1):
            name = os.fsdecode(os.fsencode(path)[-_NAME_BYTES:]).replace("/", "%")
            with open(f"{folder}/{number}{name}", "wb") as file:
                file.write(data)
        # So that nobody restores half a copy.
        os.rename(folder, whole := folder.removesuffix(_UNFINISHED))
    except OSError as error:
        log.warning("a patch goes ahead with no copy of its files: %s", error)
        discard(folder)
        return None
    return whole


def discard(folder: str | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
