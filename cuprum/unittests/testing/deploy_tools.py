"""One small deploy tool, written three ways. Each takes the name of a bug to have, or None.

The tool takes a lock, saves the list of files of a revision, builds, charges for the deploy, and
then switches over. The charge is not safe to repeat.
"""

import subprocess

import anyio

import cuprum
from cuprum import File, Retry


def blocking(site, bug):
    lock, run = site / "lock", cuprum.run_sync
    lock.touch()
    try:
        manifest = File(site / "manifest", atomic=bug != "partial output")
        run(["git", "ls-files"], stdout=manifest, timeout=60)
        timeout = None if bug == "missing timeout" else 600
        run(["make"], timeout=timeout, check=bug != "ignored failure")
        run(["charge"], timeout=60, retry=Retry(2) if bug == "unsafe retry" else None)
        run(["switch"], timeout=60)
    except BaseException as error:
        if not keeps_the_lock(bug, error):
            lock.unlink()
        raise
    lock.unlink()


async def awaiting(site, bug):
    lock = site / "lock"
    lock.touch()
    try:
        manifest = File(site / "manifest", atomic=bug != "partial output")
        await cuprum.run(["git", "ls-files"], stdout=manifest, timeout=60)
        # This timeout is the event loop's own.
        with anyio.fail_after(None if bug == "missing timeout" else 600):
            await cuprum.run(["make"], check=bug != "ignored failure")
        await cuprum.run(["charge"], timeout=60, retry=Retry(2) if bug == "unsafe retry" else None)
        await cuprum.run(["switch"], timeout=60)
    except BaseException as error:
        if not keeps_the_lock(bug, error):
            lock.unlink()
        raise
    lock.unlink()


def standard(site, bug):
    lock = site / "lock"
    lock.touch()
    try:
        listing = subprocess.run(["git", "ls-files"], capture_output=True, timeout=60)
        if listing.returncode == 0 or (bug == "partial output" and listing.stdout):
            (site / "manifest").write_bytes(listing.stdout)
        listing.check_returncode()
        timeout = None if bug == "missing timeout" else 600
        subprocess.run(["make"], timeout=timeout, check=bug != "ignored failure")
        try:
            subprocess.check_call(["charge"], timeout=60)
        except subprocess.CalledProcessError:
            if bug != "unsafe retry":
                raise
            subprocess.check_call(["charge"], timeout=60)
        subprocess.check_call(["switch"], timeout=60)
    except BaseException as error:
        if not keeps_the_lock(bug, error):
            lock.unlink()
        raise
    lock.unlink()


def keeps_the_lock(bug, error):
    """Whether the tool's clean-up misses this error, as too narrow an ``except`` clause would."""
    if bug == "clean-up skipped on cancellation":
        return not isinstance(error, Exception)
    return bug == "lock left after a failure" and isinstance(error, subprocess.CalledProcessError)
