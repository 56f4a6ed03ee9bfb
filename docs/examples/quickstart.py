"""Checksum a directory through a pipeline, then time out a stubborn process tree.

Usage: python quickstart.py [DIRECTORY]
"""

import asyncio
import sys
from pathlib import Path

from cuprum import TimeoutExpired, cmd, run, shell

# Python stands in for sha256sum, which macOS lacks before version 15.
DIGEST = "import hashlib, sys; print(hashlib.file_digest(sys.stdin.buffer, 'sha256').hexdigest())"
SHA256 = cmd(sys.executable, "-c", DIGEST)


async def main(directory: Path) -> None:
    pack = cmd("tar", "cf", "-", ".", cwd=directory) | cmd("gzip", "-n") | SHA256
    result = await run(pack, timeout=60)
    print(f"{directory}: sha256 {result.stdout.strip()} in {result.duration:.3f}s")

    stubborn = shell("trap '' TERM; sleep 30 & echo step 1 done; echo waiting for lock >&2; wait")
    try:
        await run(stubborn, timeout=1, grace=0.5)
    except TimeoutExpired as error:
        print(f"partial output: {error.stdout!r}")
        print(error)
        print(f"survivors: {list(error.result.survivors)}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
