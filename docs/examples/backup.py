"""Back up a PostgreSQL database without its e-mail addresses, and print the backup's SHA-256.

Usage: python backup.py DATABASE ARCHIVE [TIMEOUT_SECONDS]
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from cuprum import CuprumError, File, Retry, cmd, run_sync, transform


def redact(lines: Iterator[str]) -> Iterator[str]:
    # In a dump, a backslash and the letter after it stand for one character, such as a line break.
    address = re.compile(r"(\\.)|(?:(?<=\\.)|(?<![\w.+-]))[\w.+-]+@[\w.-]+")
    for line in lines:
        yield address.sub(lambda found: found[1] or "redacted@example.invalid", line)


def backup(database: str, archive: Path, timeout: float = 3600) -> str:
    # If a stage fails, the next never sees the end of its input, and the old archive stays.
    run_sync(
        cmd("pg_dump", "--dbname", database) | transform(redact) | cmd("gzip"),
        stdout=File(archive, atomic=True),
        umask=0o077,
        timeout=timeout,
        retry=Retry(3, backoff=0.2),
    )
    with archive.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


if __name__ == "__main__":
    try:
        print(backup(sys.argv[1], Path(sys.argv[2]), *map(float, sys.argv[3:])))
    except CuprumError as error:
        sys.exit(f"backup failed: {error}")
