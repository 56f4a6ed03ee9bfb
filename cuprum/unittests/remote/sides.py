"""Real remote sides that need no port and change nothing on the machine."""

import getpass
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from cuprum import Via
from cuprum.unittests.support import bare_program, eventually, written

# Real-time signals are queued, so a second one cannot merge with the first and go unseen.
QUEUED = int(getattr(signal, "SIGRTMIN", 0)) + 2
COUNTER = list(bare_program("remote/count_signals", QUEUED).argv)
"""Notes each ``QUEUED`` signal in the file that its argument names, and exits after the last."""


def need(program):
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    return path or pytest.skip(f"needs {program}")


class Sshd:
    """Each connection starts an sshd of its own, on a pipe."""

    def __init__(self, folder):
        self.folder = folder
        self.server = [need("sshd"), "-i", "-f", f"{folder}/config"]
        for name in ("host", "user", "stranger"):
            keygen = [need("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(keygen, check=True)
        (folder / "known_hosts").write_text("remote " + (folder / "host.pub").read_text())
        (folder / "config").write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\n"
            f"UsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"LogLevel QUIET\nSetEnv HOME={folder}\nAcceptEnv CUPRUM_RUNS\n"
        )
        for argv in ([*self.server, "-t"], [*self.via().prefix, "true"]):
            check = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            if check.returncode:
                pytest.skip(f"plain ssh does not work here: {check.stderr.strip()}")

    def via(self, *options, login=None, key="user"):
        """``login`` is a line for sh that stands in for the login shell."""
        server = self.server + ([] if login is None else ["-o", f"ForceCommand={login}"])
        settings = {
            "ProxyCommand": shlex.join(server),
            "UserKnownHostsFile": self.folder / "known_hosts",
            "IdentityFile": self.folder / key,
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "KexAlgorithms": "curve25519-sha256",  # The default takes far more CPU time.
            "SendEnv": "CUPRUM_RUNS",  # The check for leaks then sees the remote side too.
        }
        ours = [f"-o{name}={value}" for name, value in settings.items()]
        return Via.ssh(f"{getpass.getuser()}@remote", "-F", os.devnull, *options, *ours)


def with_shell(folder, shell):
    """A local prefix whose ``sh`` is that shell. With BusyBox, all the tools are its own too."""
    program = need(shell)
    if shell == "busybox":
        for tool in subprocess.check_output([program, "--list"], text=True).split():
            (folder / tool).symlink_to(program)
        return Via(["env", f"PATH={folder}"])
    (folder / "sh").symlink_to(program)
    return Via(["env", f"PATH={folder}:{os.environ['PATH']}", "LANG=C.UTF-8"])


def notes_of_counter(path):
    eventually(lambda: "done" in (written(path) or []))
    return written(path)


def own_processes(name):
    found = []
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (each.name() == name)
    return found
