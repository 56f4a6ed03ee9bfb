"""Archive a directory. A good archive is never replaced by half of one.

Usage: python backup.py DIRECTORY ARCHIVE
"""

import sys
from pathlib import Path

from cuprum import CuprumError, File, cmd, run_sync


def backup(directory: Path, archive: Path, timeout: float = 3600) -> None:
    # If tar fails, gzip never sees the end of its input; and only a success replaces the file.
    pack = cmd("tar", "cf", "-", ".", cwd=directory) | cmd("gzip")
    run_sync(pack, stdout=File(archive, atomic=True), timeout=timeout, idle_timeout=300)


if __name__ == "__main__":
    try:
        backup(Path(sys.argv[1]), Path(sys.argv[2]))
    except CuprumError as error:
        sys.exit(f"backup failed: {error}")
