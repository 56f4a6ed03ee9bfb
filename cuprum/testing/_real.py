"""Really runs a stage of a simulated run, for ``World.pass_through``.

The stage is still a simulated process, so it fits into a simulated pipeline and faults can strike
it. Its steps are made up as it goes: they start the real program, and repeat whatever that does.

The program starts only once all its input has come, and it writes to files. So it never waits for a
simulated stage, whose hour of virtual time would otherwise have to pass on the real clock.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from cuprum import subprocess
from cuprum._engine.launch import seen_from
from cuprum._engine.plan import StagePlan
from cuprum._run.pipefail import argv_with_pipefail
from cuprum.subprocess._popen import may_start
from cuprum.testing._actor import Step
from cuprum.testing._simulated import Call

T = TypeVar("T")
_GRACE = 2


def unsimulated(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a function, and let any ``Popen`` that it makes start the program that it names."""
    token = may_start.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        may_start.reset(token)


def real_pause() -> int:
    """Give real processes and threads a moment, and return how many nanoseconds it took."""
    began = time.monotonic_ns()
    time.sleep(0.001)
    return time.monotonic_ns() - began


def can_really_run(stage: StagePlan) -> bool:
    """Whether the real program exists. Raise if the stage needs something that is only pretend."""
    if stage.via is not None or stage.files:
        raise ValueError(f"pass_through cannot be used with {'via' if stage.via else 'as_file'}")
    name, env = seen_from(stage.cwd, stage.argv[0], stage.env)
    return shutil.which(name, path=env.get("PATH", os.defpath)) is not None


def really_run(stage: StagePlan, call: Call) -> Iterator[Step]:
    """The steps of a stage that really runs. Closing the generator ends the program's tree."""
    yield "read_all", None
    with TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "in").write_bytes(call.stdin)
        opened = [("in", "rb"), ("out", "wb"), ("err", "wb"), ("out", "rb"), ("err", "rb")]
        stdin, stdout, stderr, out, err = (
            stack.enter_context(Path(folder, name).open(mode)) for name, mode in opened
        )
        argv = argv_with_pipefail(stage) if stage.pipefail else stage.argv
        options = {"args": argv, "cwd": stage.cwd, **stage.popen, "env": call.env, "stdin": stdin}
        is_merged = stage.descriptors[1] == stage.descriptors[2]
        options |= {"stdout": stdout, "stderr": stdout if is_merged else stderr}
        try:
            process = unsimulated(subprocess.Popen, **options)
        except OSError as error:
            yield from [("err", f"{error}\n".encode()), ("exit", 127)]
        stack.callback(_stop, process)
        while True:
            code = process.poll()
            yield from [("out", out.read()), ("err", err.read())]
            yield ("sleep", real_pause()) if code is None else ("exit", code)


def _stop(process: "subprocess.Popen[Any]") -> None:
    for end in (process.terminate, process.kill):
        end()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
