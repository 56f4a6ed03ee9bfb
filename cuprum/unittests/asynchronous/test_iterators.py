"""``iter_lines`` and ``iter_bytes`` own their run, and every iterator can be closed."""

import gc
import os
import warnings
from contextlib import aclosing
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import CAPTURE, PIPE, File, Retry, Secret, cmd, iter_bytes, iter_lines, shell
from cuprum.testing import Script, simulate
from cuprum.unittests.live.ways import collect
from cuprum.unittests.support import SOON, alive, eventually, eventually_async, on_loop

# It prints the pid of a grandchild.
TREE = shell("sleep 30 & echo $!; wait")


@pytest.fixture(params=["blocking", "asyncio", "uvloop", "trio"])
def read_into(request):
    """Appends an iterator's items to a list, with ``for`` or with ``async for``."""

    def read(items, iterator):
        async def main():
            async for item in iterator:
                items.append(item)

        items.extend(iterator) if request.param == "blocking" else on_loop(request.param, main)
        return items

    return read


@pytest.mark.each_loop
def test_they_give_all_the_output(read_into):
    text = "a\r\nb\n\né"
    assert read_into([], iter_lines(["cat"], input=text)) == ["a", "b", "", "é"]
    assert "".join(read_into([], iter_lines(["cat"], input=iter(text), keepends=True))) == text
    data = os.urandom(3 << 20)
    assert b"".join(read_into([], iter_bytes(cmd("gzip", -1) | cmd("zcat"), input=data))) == data
    assert read_into([], iter_lines(["cat"], pty=True)) == []


@pytest.mark.parametrize(
    ("script", "options", "error"),
    [
        ("exit 3", {}, cuprum.CommandFailed),
        ("sleep 30", {"timeout": 2 * SOON}, cuprum.TimeoutExpired),
        ("sleep 30 & exit", {"drain": 0.05}, cuprum.CuprumError),
        ("printf %0200d 0; sleep 30", {"max_output": 100}, cuprum.OutputLimitExceeded),
    ],
)
def test_a_run_that_ends_badly_raises_after_its_output(read_into, script, options, error):
    target = shell(f'echo "no $1" >&2; echo half; {script}', Secret("hunter2"))
    lines, iterator = [], iter_lines(target, **options)
    with pytest.raises(error, match=r"no \*\*\*"):
        read_into(lines, iterator)
    assert lines == ["half"]


def test_a_failed_input_is_raised(read_into):
    def pieces():
        yield "half\n"
        raise LookupError

    with pytest.raises(LookupError):
        read_into([], iter_lines(shell("cat && touch whole"), input=pieces()))
    assert os.listdir() == []


def test_the_run_starts_with_the_first_item(read_into, seen):
    missing, closed = iter_bytes(["no such program"]), iter_bytes(["touch", "ran"])
    closed.close()
    assert (read_into([], closed), seen) == ([], [])
    for _ in range(2):
        with pytest.raises(cuprum.ProgramNotFound):
            read_into([], missing)
    assert os.listdir() == []


def test_they_keep_the_scope_and_the_budget_that_they_were_made_in(read_into):
    with cuprum.scope(env={"WORD": "kept"}), cuprum.budget(2 * SOON):
        lines, iterator = [], iter_lines(shell("echo $WORD; sleep 30"))
    with pytest.raises(cuprum.TimeoutExpired, match="budget"):
        read_into(lines, iterator)
    assert lines == ["kept"]


def test_much_stderr_is_neither_kept_nor_waited_for(read_into):
    with pytest.raises(cuprum.CommandFailed) as caught:
        read_into([], iter_lines(shell("seq 3000000 >&2; exit 1")))
    stderr = caught.value.result.stderr
    assert len(stderr) < 200_000 and stderr.endswith("\n3000000\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stdin": PIPE}, "stdin=PIPE"),
        ({"stdout": Path("out")}, "reads stdout"),
        ({"retry": Retry(2)}, "retry"),
        ({"dry_run": True}, "dry_run"),
        ({"keepends": 1}, "keepends"),
        ({"ok_codes": [1]}, r"iter_lines\(\) has no option"),
    ],
)
def test_what_cannot_work_is_refused_at_the_call(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        iter_lines(["true"], **options)


def test_a_blocking_reader_that_leaves_has_stopped_the_tree():
    for pid in iter_lines(TREE, stdout=[CAPTURE, File("out", atomic=True)]):  # noqa: B007
        break
    assert not alive(pid) and os.listdir() == []
    with iter_lines(TREE) as lines:
        pid = next(lines)
    assert not alive(pid) and list(lines) == []


@pytest.mark.each_loop
def test_an_async_reader_that_leaves_stops_the_tree(loop):
    async def main():
        for block in (aclosing(iter_lines(TREE)), iter_lines(TREE)):
            async with block as lines:
                pid = await anext(lines)
            assert not alive(pid) and await collect(lines) == []
        async for pid in iter_lines(TREE):  # noqa: B007
            break
        await eventually_async(lambda: not alive(pid))

    gc.disable()  # No cycle may stand between the last reference and the end of the run.
    try:
        loop(main)
    finally:
        gc.enable()


@pytest.mark.each_loop
def test_cancelling_the_reader_stops_the_tree_and_the_rest_is_no_clean_end(loop):
    async def main():
        lines = iter_lines(TREE)
        pid = await anext(lines)
        with anyio.move_on_after(0.01):
            await anext(lines)
        assert not alive(pid)
        with pytest.raises(cuprum.CuprumError):
            await anext(lines)

    loop(main)


@pytest.mark.each_loop
def test_a_reader_that_is_dropped_as_its_loop_ends_leaves_nothing(loop):
    async def main():
        return await anext(iter_lines(TREE, stderr=File("out", atomic=True)))

    pid = loop(main)
    eventually(lambda: not alive(pid) and os.listdir() == [])


def test_a_reader_that_stalls_holds_the_child_back(loop):
    async def main():
        async with iter_bytes(shell("head -c 30000000 /dev/zero; touch done")) as chunks:
            size = len(await anext(chunks))
            await anyio.sleep(SOON)
            assert os.listdir() == []
            assert size + sum(map(len, await collect(chunks))) == 30_000_000

    loop(main)


def test_they_are_simulated(read_into):
    with simulate() as world:
        world.on("make", script=Script().out("a\n").sleep(3600).out("b\n").exit(2))
        with pytest.raises(cuprum.CommandFailed):
            read_into(lines := [], iter_lines(["make"]))
        assert (lines, world.now) == (["a", "b"], 3600)


def test_closing_a_process_reader_leaves_the_rest_to_the_next(loop):
    async def main():
        async with cuprum.start(["seq", 3]) as process:
            async with aclosing(process.lines()) as lines:
                assert await anext(lines) == "1"
            async with aclosing(process.chunks()) as chunks:
                assert (await collect(lines), await collect(chunks)) == ([], [b"2\n3\n"])

    loop(main)


@pytest.mark.each_loop
def test_a_generator_that_yields_inside_a_block_can_be_dropped(loop, caplog):
    story = []

    async def follow():
        try:
            async with cuprum.start(TREE) as process:
                async for line in process.lines():
                    yield line
        except BaseException as error:
            story.append(type(error))
            raise

    async def main():
        async for pid in follow():  # noqa: B007
            break
        await eventually_async(lambda: story)
        assert not alive(pid)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # trio warns of any that is dropped.
        loop(main)
    # An error in a generator's finalizer is only logged.
    assert (story, caplog.text) == ([GeneratorExit], "")
