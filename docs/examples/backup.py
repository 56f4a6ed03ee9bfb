"""Back up an SQLite database without its e-mail addresses, and print the backup's SHA-256.

Usage: python backup.py DATABASE ARCHIVE
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from cuprum import CuprumError, File, cmd, run_sync, transform


def redact(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        yield re.sub(r"(?<![\w.+-])[\w.+-]+@[\w.-]+", "redacted@example.invalid", line)


def backup(database: Path, archive: Path, timeout: float = 3600) -> str:
    sqlite = cmd("sqlite3", "-readonly", database.absolute())
    run_sync(sqlite("PRAGMA quick_check"), timeout=timeout)  # `.dump` would not fail on junk.
    digest = hashlib.sha256()
    # If a stage fails, the next never sees the end of its input, and the old archive stays.
    run_sync(
        sqlite(".dump") | transform(redact) | cmd("gzip"),
        stdout=[File(archive, atomic=True), digest.update],
        timeout=timeout,
    )
    return digest.hexdigest()


if __name__ == "__main__":
    try:
        print(backup(Path(sys.argv[1]), Path(sys.argv[2])))
    except CuprumError as error:
        sys.exit(f"backup failed: {error}")
