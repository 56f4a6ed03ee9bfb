"""Questions about paths, for the caller's thread.

``os.path.exists`` and its relatives swallow every ``OSError``, a signal handler's included.
"""

import os

from cuprum._host.system_errors import suppress_system_errors


def status_of(path: str, *, follow_links: bool = True) -> os.stat_result | None:
    """None if it does not exist, or cannot be reached."""
    with suppress_system_errors():
        return os.stat(path, follow_symlinks=follow_links)
    return None


def mode_of(path: str, *, follow_links: bool = True) -> int:
    """For the tests of the ``stat`` module, all of which are false for a missing file."""
    status = status_of(path, follow_links=follow_links)
    return 0 if status is None else status.st_mode


def place_of(path: str) -> tuple[object, str]:
    """Equal for two paths to one directory entry, but not for two links to one file."""
    directory, name = os.path.split(os.path.normcase(path))
    status = status_of(directory)
    return directory if status is None else (status.st_dev, status.st_ino), name
