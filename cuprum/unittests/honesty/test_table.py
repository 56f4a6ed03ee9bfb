"""Each way of giving input and of taking output, crossed with each way that a run can end.

One job is used throughout: it copies its input to its output, and leaves the file ``saw the end``
if its input ended. It ignores SIGTERM, so only our guards keep it from taking half for the whole.
In every cell the run is refused before it starts, or is not ok, or has exactly the data.
"""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import psutil
import pytest

import cuprum
from cuprum import CAPTURE, PIPE, CuprumError, File, Retry, as_file, cmd, shell, transform
from cuprum.unittests.support import alive, disk_full_at, eventually, host_argv, started, written

DATA = b"".join(b"row %d\n" % n for n in range(20_000))
HALF = DATA[: len(DATA) // 2]
COPY = """trap '' TERM; echo $$ >pid; cat "$@" && touch 'saw the end'"""


def job(script=COPY):
    return shell(script)


def opened(stack, name, mode):
    return stack.enter_context(open(name, mode))


# Each is given the job, and gives the target with its options.
INPUTS = {
    "bytes": lambda job, stack: (job, {"input": DATA}),
    "list": lambda job, stack: (job, {"input": DATA.splitlines(True)}),
    "iterator": lambda job, stack: (job, {"input": iter(DATA.splitlines(True))}),
    "Path": lambda job, stack: (job, {"stdin": Path("in")}),
    "open file": lambda job, stack: (job, {"stdin": opened(stack, "in", "rb")}),
    "stage": lambda job, stack: (cmd("cat", "in") | job, {}),
    "transform": lambda job, stack: (cmd("cat", "in") | transform(iter) | job, {}),
    "as_file of data": lambda job, stack: (job(as_file(DATA)), {}),
    "as_file of a command": lambda job, stack: (job(as_file(cmd("cat", "in"))), {}),
}
CANNOT_BE_REPLAYED = {"iterator", "open file"}


def in_memory(sink, held):
    return {"stdout": sink(held)}, lambda result: held.getvalue()


def on_disk(stdout):
    return {"stdout": stdout}, lambda result: Path("out").read_bytes()


def appended():
    return {"stdout": File("out", append=True)}, lambda result: Path("out").read_bytes()[3:]


# Each gives the options, and a way to read back what was stored.
OUTPUTS = {
    "capture": lambda stack: ({}, lambda result: result.stdout_bytes),
    "Path": lambda stack: on_disk(Path("out")),
    "atomic": lambda stack: on_disk(File("out", atomic=True)),
    "atomic and capture": lambda stack: on_disk([File("out", atomic=True), CAPTURE]),
    "atomic and callable": lambda stack: on_disk([File("out", atomic=True), len]),
    "appended": lambda stack: appended(),
    "open file": lambda stack: on_disk(opened(stack, "out", "wb")),
    "object": lambda stack: in_memory(lambda held: held, io.BytesIO()),
    "callable": lambda stack: in_memory(lambda held: lambda data: held.write(data), io.BytesIO()),
}


@pytest.fixture(autouse=True)
def _files(_in_an_empty_directory):
    Path("in").write_bytes(DATA)


def cells(script=COPY, inputs=INPUTS):
    for source in inputs:
        for destination in OUTPUTS:
            for name in {"tried", "saw the end"} & set(os.listdir()):
                os.remove(name)
            Path("out").write_bytes(b"old")
            with ExitStack() as stack:
                target, given = inputs[source](job(script), stack)
                taken, stored = OUTPUTS[destination](stack)
                yield source, destination, target, given | taken, stored
            assert not [name for name in os.listdir() if name.endswith(".tmp")]


def assert_not_committed(destination):
    assert not Path("saw the end").exists()
    assert "atomic" not in destination or Path("out").read_bytes() == b"old"


def test_success(run):
    for source, destination, target, options, stored in cells():
        assert stored(run(target, **options)) == DATA, (source, destination)


def test_a_failure_of_the_job(run):
    for _, destination, target, options, _ in cells('head -c 1000 "$@"; exit 1'):
        assert not run(target, check=False, **options).ok
        assert_not_committed(destination)


def test_a_retry(run):
    script = f'[ -e tried ] || {{ touch tried; head -c 1000 "$@"; exit 1; }}; {COPY}'
    for source, destination, target, options, stored in cells(script):
        if source in CANNOT_BE_REPLAYED:
            with pytest.raises(ValueError, match="retry"):
                run(target, retry=Retry(2, backoff=0), **options)
            assert not Path("tried").exists()
        else:
            result = run(target, retry=Retry(2, backoff=0), **options)
            assert result.earlier and stored(result) == DATA, (source, destination)


def test_leaving_a_block():
    for source, destination, target, options, stored in cells():
        has_input = bool(options.keys() & {"input", "stdin"})
        try:
            with cuprum.start(target, grace=30 if has_input else 0.02, **options) as process:
                pass
        except CuprumError:  # With no input of ours to finish, it was stopped at once.
            assert "atomic" in destination and not has_input and stored(None) == b"old"
        else:
            result = process.poll()
            assert result.ok or not (has_input or "atomic" in destination)
            assert not result.ok or stored(result) == DATA, (source, destination)


ON_DISK = ("Path", "atomic", "atomic and capture", "atomic and callable", "appended", "open file")


def test_a_full_disk(run):
    """A program that writes a file by itself has to report its own failure, as ``cat`` does."""
    inputs = {name: given for name, given in INPUTS.items() if name != "as_file of data"}
    for _, destination, target, options, stored in cells(inputs=inputs):
        if destination not in ON_DISK:
            continue
        with disk_full_at(len(HALF)), pytest.raises(CuprumError):
            run(target, grace=0.02, **options)
        assert "atomic" not in destination or stored(None) == b"old"


def test_a_job_that_is_cut_off(run, via):
    script = 'head -c 1000 "$@"; sleep 30 &'
    for _, destination, target, options, stored in cells(script, {"bytes": INPUTS["bytes"]}):
        with pytest.raises(CuprumError, match="background job") as caught:
            run(target, drain=0.02, check=False, stderr=cuprum.DEVNULL, via=via, **options)
        assert not caught.value.result.ok
        assert "atomic" not in destination or stored(None) == b"old"


def test_a_thread_pool_in_a_dry_run():
    for _, _, target, options, _ in cells():
        with cuprum.scope(dry_run=True), ThreadPoolExecutor() as pool:
            assert not pool.submit(cuprum.run_sync, target, **options).result().ok
        assert not Path("pid").exists()


@pytest.mark.parametrize("ending", ["success", "failure", "retry"])
def test_through_via(run, ending):
    """A prefix that stays on this machine takes the same path as ssh, and is far quicker."""
    half = 'touch tried; head -c 1000 "$@"; exit 1'
    script = {"success": COPY, "failure": half, "retry": f"[ -e tried ] || {{ {half}; }}; {COPY}"}
    inputs = {name: INPUTS[name] for name in ("bytes", "Path", "stage")}
    retry = Retry(2, backoff=0) if ending == "retry" else None
    for source, destination, target, options, stored in cells(script[ending], inputs):
        result = run(target, via=cuprum.Via(["env"]), retry=retry, check=False, **options)
        if ending == "failure":
            assert not result.ok
            assert_not_committed(destination)
        else:
            assert result.ok and stored(result) == DATA, (source, destination)


def half_then(ending, stall=lambda: time.sleep(30)):
    """The ways of giving input that can stop half way."""

    def pieces(_=None):
        yield HALF
        if ending == "exit 1":
            raise ZeroDivisionError
        stall()

    half = shell(f"head -c {len(HALF)} in; echo note >&2; {ending}")
    return {
        "iterator": lambda job, stack: (job, {"input": pieces()}),
        "stage": lambda job, stack: (half | job, {}),
        "transform": lambda job, stack: (half | transform(iter) | job, {}),
        "function": lambda job, stack: (transform(pieces) | job, {}),
        "as_file of a command": lambda job, stack: (job(as_file(half)), {}),
    }


@pytest.mark.parametrize("ending", ["exit 1", "kill -PIPE $$", "kill -KILL $$"])
def test_a_failure_of_the_input(run, ending):
    inputs = half_then(ending)
    if ending != "exit 1":
        del inputs["iterator"], inputs["function"]
    for _, destination, target, options, _ in cells(inputs=inputs):
        with pytest.raises((cuprum.CommandFailed, ZeroDivisionError)):
            run(target, grace=0.02, **options)
        assert_not_committed(destination)


def is_the_job(process):
    with suppress(psutil.Error):
        return COPY in process.cmdline()


@pytest.mark.parametrize("source", half_then(""))
def test_a_timeout(source):
    def until_the_job_is_dead():
        """An iterator that returned any sooner would have given its whole input."""
        time.sleep(0.2)  # A function can begin before the job has.
        eventually(lambda: not any(map(is_the_job, psutil.Process().children())))

    inputs = {source: half_then("sleep 30", until_the_job_is_dead)[source]}
    for _, destination, target, options, _ in cells(inputs=inputs):
        with pytest.raises(cuprum.TimeoutExpired):
            cuprum.run_sync(target, timeout=0.1, grace=0.02, **options)
        assert_not_committed(destination)


def test_leaving_a_block_before_the_input_is_closed():
    sent = {"send": lambda job, stack: (job, {"stdin": PIPE})}
    for _, destination, target, options, _ in cells(inputs=sent):
        with pytest.raises(CuprumError) if "atomic" in destination else nullcontext():
            with cuprum.start(target, grace=0.02, **options) as process:
                process.send_sync(HALF)
        assert not process.poll().ok
        assert_not_committed(destination)


HOST = """
    from contextlib import ExitStack
    from cuprum.unittests.honesty.test_table import OUTPUTS, half_then, job
    stack = ExitStack()
    target, options = half_then("sleep 30")[sys.argv[1]](job(), stack)
    run_sync(target, grace=0.1, **options, **OUTPUTS[sys.argv[2]](stack)[0])
"""


@pytest.mark.parametrize("destination", ["capture", "atomic", "atomic and callable"])
@pytest.mark.parametrize("source", half_then(""))
def test_the_hosts_death(source, destination):
    Path("out").write_bytes(b"old")
    with started(host_argv(HOST, source, destination)) as host:
        (pid,) = eventually(lambda: written(Path("pid")))
        host.send_signal(signal.SIGKILL)
        eventually(lambda: not alive(pid))
    assert_not_committed(destination)
    assert sorted(os.listdir()) == ["in", "out", "pid"]
