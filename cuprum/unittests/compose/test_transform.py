"""Python stages."""

import contextvars
import os
import threading
from itertools import count

import pytest

import cuprum
from cuprum import File, cmd, run_sync, shell, transform
from cuprum.testing import Script, simulate
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import GENEROUS, eventually, in_time, run_program


def shout(lines):
    for line in lines:
        yield line.upper()


def unchanged(pieces):
    yield from pieces


@pytest.mark.parametrize(
    "pipeline",
    [
        transform(shout),
        transform(shout) | cmd("cat"),
        cmd("cat") | transform(shout),
        cmd("cat") | transform(shout) | transform(unchanged, binary=True) | cmd("cat"),
    ],
    ids=str,
)
def test_it_may_stand_anywhere(every_run, pipeline):
    assert (
        every_run(pipeline, input=b"a\r\n\xff\rb\n\nlast").stdout_bytes == b"A\r\n\xff\rB\n\nLAST"
    )


def test_lines_are_whole_however_they_arrive():
    text = "".join(f"{'é' * (n % 50)}\x0b{n}\r\n" for n in range(50_000))
    numbered = transform(lambda lines: (f"{len(line)} " for line in lines))
    result = run_sync(cmd("dd", "bs=4093") | numbered, input=text)
    assert result.stdout.split() == [str(len(line) + 1) for line in text.split("\n")[:-1]]


def test_it_uses_the_runs_encoding_and_context():
    greeting = contextvars.ContextVar("greeting")
    greeting.set("é")
    stage = transform(lambda lines: (greeting.get() + line for line in lines))
    assert run_sync(stage, input="a\nb\n", encoding="utf-16").stdout == "éa\néb\n"


def test_the_result_lists_it_and_blames_the_right_process(seen):
    with pytest.raises(cuprum.CommandFailed, match=r"transform\(shout\).*stage 3 of 3") as caught:
        run_sync(cmd("echo", "a") | transform(shout) | shell("cat; exit 4"))
    first, function, last = caught.value.result.stages
    assert (function.argv, function.pid, function.returncode) == (("transform(shout)",), None, 0)
    assert {getattr(event, "pid", first.pid) for event in seen} == {first.pid, last.pid}
    assert None not in (last.usage.cpu_time, caught.value.result.usage.cpu_time)


@pytest.mark.parametrize("error", [ValueError(), BrokenPipeError(), SystemExit()], ids=repr)
@pytest.mark.parametrize("fail_fast", [True, False])
def test_what_it_raises_is_raised_and_the_next_stage_sees_no_end(run, tmp_path, error, fail_fast):
    def breaks(lines):
        yield next(lines)
        raise error

    pipeline = cmd("yes") | transform(breaks) | shell("cat && touch done")
    options = {"stdout": File(tmp_path / "out", atomic=True), "check": False}
    with pytest.raises(type(error)) as caught:
        run(pipeline, cwd=tmp_path, fail_fast=fail_fast, **options)
    assert caught.value is error and os.listdir(tmp_path) == []


def test_it_sees_no_end_after_its_producer_has_failed(run):
    story = []

    def watches(lines):
        try:
            yield from lines
            story.append("the end")
        finally:
            story.append("unwound")

    with pytest.raises(cuprum.CommandFailed, match="stage 1 of 2"):
        run(shell("echo half; sleep .1; exit 1") | transform(watches))
    assert eventually(lambda: story) == ["unwound"]


@pytest.mark.parametrize("then", [None, cmd("cat")])
def test_one_that_is_stuck_does_not_delay_the_return(run, then):
    release = threading.Event()

    def stuck(lines):
        yield "so far\n"
        release.wait(2 * GENEROUS)

    pipeline = cmd("yes") | transform(stuck)
    with in_time(), pytest.raises(cuprum.TimeoutExpired) as caught:
        run(pipeline | then if then else pipeline, timeout=0.6, grace=30, drain=30)
    release.set()
    assert caught.value.stdout == "so far\n"


def test_either_neighbour_may_leave_early():
    endless = transform(lambda _: (f"{n}\n" for n in count()))
    assert run_sync(endless | cmd("head", -2)).stdout == "0\n1\n"
    assert run_sync(cmd("yes") | transform(lambda lines: [next(lines)])).stdout == "y\n"


def test_a_reader_that_does_not_read_holds_it_back():
    made = count()
    flood = transform(lambda _: (b"x" * 4096 for _ in made))
    with pytest.raises(cuprum.TimeoutExpired):
        run_sync(flood | cmd("sleep", 30), timeout=0.5)
    assert next(made) < 1000


def test_a_lone_line_gets_through_while_the_function_waits():
    with cuprum.start(transform(shout) | cmd("cat"), stdin=cuprum.PIPE) as process:
        assert [process.request_sync(word, timeout=GENEROUS) for word in "ab"] == ["A", "B"]


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda lines: None, TypeError, "returned None"),
        (lambda lines: [1], TypeError, "not int"),
        (unchanged, cuprum.OutputLimitExceeded, "longer than max_output=1000"),
    ],
)
def test_mistakes_are_named(function, kind, words):
    with pytest.raises(kind, match=words):
        run_sync(cmd("cat", "/dev/zero") | transform(function), max_output=1000)


def test_it_is_refused_unless_it_is_an_ordinary_function():
    async def later(lines):
        yield ""

    for wrong in (later, "sort"):
        with pytest.raises(TypeError, match="ordinary function"):
            transform(wrong)
    with pytest.raises(TypeError, match="no arguments"):
        transform(shout)("-n")


def test_it_is_simulated():
    with simulate() as world:
        world.on("dump", script=Script().out("a\n").sleep(60).out("b"))
        result = run_sync(cmd("dump") | transform(shout) | Script().copy_stdin().command())
        assert (result.stdout, world.now, len(world.calls)) == ("A\nB", 60, 2)
        with pytest.raises(ZeroDivisionError):
            run_sync(cmd("dump") | transform(lambda lines: 1 / 0))


@pytest.mark.parametrize(
    "before",
    ["signal.signal(signal.SIGPIPE, signal.SIG_DFL)", "import gevent.monkey as m; m.patch_all()"],
)
def test_it_works_in_an_awkward_host(before):
    code = """
        print(run_sync(transform(lambda _: iter(lambda: "y\\n", 0)) | cmd("head", -1)).stdout)
    """
    assert in_host(code, before_import=before) == ["y"]


def test_a_forked_child_does_not_hold_its_pipes():
    assert run_program("compose/fork_beside_transform") == ["True"]
