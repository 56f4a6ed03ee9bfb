"""Makes up runs for the soak: a command, its options, and what has to come of them."""

import codecs
import io
import os
import signal
import sys

from cuprum import (
    CAPTURE,
    DEVNULL,
    STDOUT,
    File,
    Keep,
    Limits,
    Outcome,
    as_file,
    cmd,
    shell,
    transform,
)
from cuprum._host.native import OwnedFile
from cuprum.unittests.stress.promises import MARK, require

# Longer than the soak waits for a run, so that a child which nobody stops is noticed.
SLEEP = "sleep 50"
_FLOOD = "".join(f"{number}\n" for number in range(1, 20_001)).encode()  # More than a pipe holds.
# Python's import machinery would swallow a handler's TimeoutError, so nothing is left to import.
_CODECS = [codecs.lookup(name) for name in ("ascii", "latin-1")]
_PASSED = OwnedFile(os.devnull)


class Job:
    """By default, ``echo word``. Each option that is drawn changes the job and what it expects."""

    def __init__(self, random, word, folder, shared=False):
        """Jobs that are ``shared``, and drawn alike, have the same options, as a batch needs."""
        self.random, self.word, self.folder, self.shared = random, word, folder, shared
        self.target = cmd("echo", word)
        self.options = {}
        self.outcome = Outcome.SUCCEEDED
        self.output = self.line = f"{word}\n".encode()
        self.hurried = False  # Whether it has a limit so short that it may go either way.
        self.read = lambda result: result.stdout_bytes
        self.checks = []
        self.files = []
        if random.random() < 0.35:
            random.choice(_COMMANDS)(self)
        self.streams_plainly = not self.options.keys() & {"keep", "max_output", "encoding"}
        if self.streams_plainly and self.output == self.line and random.random() < 0.4:
            self.streams_plainly = False
            random.choice(_SHARED_ROUTES if shared else _ROUTES)(self)
        for extra in _EXTRAS:
            if random.random() < 0.15:
                extra(self)

    def __repr__(self):
        return f"{self.target!r} with {self.options}"

    def judge(self, result, also=()):
        """``also`` has the outcomes that what was done to the run can explain."""
        allowed = {self.outcome, *also, *([Outcome.TIMED_OUT] if self.hurried else [])}
        if (also or self.hurried) and result.truncated and result.returncode == 0:
            # It was stopped, or its deadline came, just after its exit. Another thread's spawn
            # still had a copy of an output pipe, and there was no time to tell that from a
            # background job.
            allowed.add(Outcome.FAILED)
        require(result.outcome in allowed, f"expected {self.outcome.name}, got {result!r}")
        output = self.read(result)
        if result.ok or (result.outcome is self.outcome is Outcome.FAILED and not also):
            require(output == self.output, f"{result!r} has the wrong output: {output[:200]}")
        elif "keep" not in self.options:
            require(self.output.startswith(output), f"{result!r} has stray output: {output[:200]}")
        for check in self.checks:
            require(check(result), f"{check.__qualname__} does not hold for {result!r}")

    def replace(self, target, outcome, output):
        """For a caller that runs a command of its own in place of this one."""
        self.target, self.outcome, self.output, self.hurried = target, outcome, output, False
        self.read, self.checks, self.options = lambda result: result.stdout_bytes, [], {}

    def file(self, content):
        path = self.folder / f"{self.word}.{len(self.files)}"
        path.write_bytes(content)
        self.files.append(path)
        return path

    def shared_word(self):
        return f"shared-{self.random.getrandbits(32)}"


# What the command does


def _fails(job):
    job.target, job.outcome = shell(f"echo {job.word}; exit 3"), Outcome.FAILED


def _is_missing(job):
    job.target, job.outcome, job.output = cmd(f"/{job.word}/missing"), Outcome.SPAWN_FAILED, b""


def _pipeline(job):
    job.target |= cmd("cat")


def _floods(job):
    job.target, job.output = cmd("seq", 20_000), _FLOOD


def _hangs(job):
    script = job.random.choice(["exec {}", "trap '' TERM INT HUP; exec {}", "setsid {} & wait"])
    job.target = shell(f"echo {job.word}; {script.format(SLEEP)}")
    job.outcome = Outcome.TIMED_OUT
    job.options.update(timeout=job.random.uniform(0, 0.02), grace=job.random.uniform(0, 0.01))


def _idle_timeout(job):
    _hangs(job)
    job.options["idle_timeout"] = job.options.pop("timeout")


def _idle_on(job):
    _idle_timeout(job)
    job.options["idle_on"] = job.random.choice(["work", "output"])


def _fail_fast(job):
    job.options["fail_fast"] = fast = job.random.random() < 0.5
    job.target = cmd("false") | (cmd(*SLEEP.split()) if fast else cmd("cat"))
    job.outcome, job.output = Outcome.FAILED, b""
    job.options["grace"] = 0.01
    job.checks.append(lambda result: result.outcome is not job.outcome or result.failed_stage == 0)


def _leftovers(job):
    job.options["leftovers"] = which = job.random.choice(["group", "all", "keep"])
    if which != "keep":
        setsid = "setsid" if which == "all" else ""
        job.target = shell(f"{setsid} {SLEEP} >/dev/null 2>&1 & echo {job.word}")
        job.options.update(drain=0.01, grace=0.01)


def _transform(job):
    job.target |= transform(iter)
    if job.random.random() < 0.5:
        job.target |= cmd("cat")


def _as_file(job):
    job.target = cmd("cat", as_file(job.random.choice([job.target, job.line])))


def _limits(job):
    job.target = shell(f"echo {job.word}; {SLEEP} | {SLEEP}")
    job.options["limits"], job.outcome = Limits(processes=2), Outcome.RESOURCE_LIMIT


def _input(job):
    job.target = cmd("cat")
    job.output = job.random.choice([job.shared_word().encode() + b"\n"] * 4 + [_FLOOD])
    whole = job.shared or job.random.random() < 0.5
    job.options["input"] = job.output if whole else iter([job.output[:3], job.output[3:]])


def _stdin(job):
    job.target = cmd("cat")
    if job.shared:
        job.options["stdin"], job.output = DEVNULL, b""
    else:
        job.options["stdin"] = job.file(job.line)


def _env(job):
    value = job.shared_word()
    job.target, job.output = cmd("printenv", "VALUE"), f"{value}\n".encode()
    job.options["env"] = {"VALUE": value}


def _inherit_env(job):
    job.target = shell(f"echo {job.word}$INHERITED")
    job.options.update(inherit_env=False, env={name: os.environ[name] for name in ("PATH", MARK)})


def _cwd(job):
    job.target, job.output = cmd("pwd", "-P"), f"{job.folder.resolve()}\n".encode()
    job.options["cwd"] = job.folder


def _keep(job):
    _floods(job)
    job.options["keep"], job.output = Keep(head=10, tail=20), _FLOOD[:10] + _FLOOD[-20:]
    job.checks.append(lambda result: not result.ok or result.dropped == len(_FLOOD) - 30)


def _max_output(job):
    _floods(job)
    job.options.update(max_output=1000, keep=None, grace=0.01)
    job.outcome = Outcome.OUTPUT_LIMIT


def _encoding(job):
    codec, errors, text = job.random.choice([("latin-1", "strict", "é"), ("ascii", "ignore", "")])
    job.target, job.output = cmd("printf", rf"{job.word}\351"), job.word.encode() + b"\xe9"
    job.options.update(encoding=codec, errors=errors)
    job.checks.append(lambda result: not result.ok or result.stdout == job.word + text)


# Where its one line goes


def _to_sink(job):
    job.options["stdout"] = sink = io.BytesIO()
    job.read = lambda result: sink.getvalue()


def _to_file(job):
    job.options["stdout"] = path = job.file(b"")
    job.read = lambda result: path.read_bytes()


def _to_atomic_file(job):
    path = job.file(b"old")
    job.options["stdout"] = File(path, atomic=True)
    # Any other run throws its output away, and leaves only the old file to check.
    job.read = lambda result: path.read_bytes() if result.ok else job.output
    job.checks.append(lambda result: result.ok or path.read_bytes() == b"old")


def _to_several(job):
    sink, path = io.BytesIO(), job.file(b"")
    job.options["stdout"] = [CAPTURE, sink.write, path]
    job.checks.append(
        lambda result: not result.ok or sink.getvalue() == path.read_bytes() == job.line
    )


def _stderr(job):
    job.options["stderr"] = job.random.choice([STDOUT, DEVNULL])
    if job.options["stderr"] is STDOUT and job.target == cmd("echo", job.word):
        job.target = shell(f"echo {job.word} >&2")


def _echo(job):
    job.options["echo"] = True
    job.checks.append(lambda result: not result.ok or job.line.decode() in sys.stdout.getvalue())


def _on_line(job):
    lines = []
    job.options["on_line"] = lines.append
    job.checks.append(lambda result: not result.ok or lines == [job.word])


def _pty(job):
    job.options.update(pty=True, stderr=DEVNULL)
    job.output = job.line.replace(b"\n", b"\r\n")


def _terminal(job):
    if job.options.get("idle_on") != "output" and "leftovers" not in job.options:
        job.options = {"stdin": DEVNULL, "stdout": CAPTURE, "stderr": CAPTURE, **job.options}
        job.options["terminal"] = True


# What goes with anything


def _timeout(job):
    if job.outcome is not Outcome.TIMED_OUT:
        job.hurried = job.random.random() < 0.7
        job.options["timeout"] = job.random.uniform(0, 0.01) if job.hurried else 60


def _grace(job):
    job.options["grace"] = job.random.choice([0, 0.001, 0.02])


def _drain(job):
    job.options.setdefault("drain", job.random.choice([0.05, 5]))


def _stop_signal(job):
    job.options["stop_signal"] = job.random.choice([signal.SIGINT, signal.SIGHUP, signal.SIGTERM])


def _stop_target(job):
    if "grace" in job.options:
        job.options["stop_target"] = "stages"


def _spare(job):
    job.options["spare"] = ["sccache"]


def _pass_fds(job):
    job.options["pass_fds"] = [_PASSED.fileno()]


def _identity(job):
    job.options.update(umask=0o027, group=os.getgid())
    if os.geteuid() == 0:
        job.options.update(user=os.getuid(), extra_groups=[])


def _harmless_extras(job):
    job.options.update(label=None if "echo" in job.options else "job", mask_output=True)
    job.options.update(retry=None, trace=False, dry_run=False, via=None)


def _check(job):
    job.options["check"] = job.random.random() < 0.3


_COMMANDS = [_fails, _is_missing, _pipeline, _floods, _hangs, _hangs, _idle_timeout, _idle_on]
_COMMANDS += [_fail_fast, _leftovers, _input, _stdin, _env, _inherit_env, _cwd, _keep]
_COMMANDS += [_max_output, _encoding, _transform, _as_file, _limits]
_SHARED_ROUTES = [_stderr, _echo, _pty, _pty, _terminal]
_ROUTES = [*_SHARED_ROUTES, _to_sink, _to_file, _to_atomic_file, _to_several, _on_line]
_EXTRAS = [_timeout, _grace, _drain, _stop_signal, _check, _stop_target, _spare, _pass_fds]
_EXTRAS += [_identity, _harmless_extras]
