"""``settle`` comes back at a prompt, and at nothing that only looks like one."""

import asyncio
import os
import shutil

import pytest

import cuprum
from cuprum import PIPE, Secret, Via, shell, start
from cuprum.testing import Script, simulate
from cuprum.unittests import portable
from cuprum.unittests.live.prompting import ANSWERED, AT_A_PROMPT, NOT_AT_A_PROMPT
from cuprum.unittests.live.ways import every_way
from cuprum.unittests.support import GENEROUS, eventually, linux_only, python, tuned_only

INPUTS = {"pty": {"pty": True}, "pipe": {"stdin": PIPE}}


def sees_waits(test):
    is_shown = os.path.exists("/proc/self/syscall")  # gVisor has no such file.
    return pytest.mark.skipif(not is_shown, reason="needs Linux itself")(tuned_only(test))


def each_of(programs):
    cases = [
        pytest.param(program, options, id=f"{name} on a {kind}")
        for name, program in programs.items()
        for kind, options in INPUTS.items()
        if kind == "pty" or program.reads_a_pipe
    ]
    return pytest.mark.parametrize(("program", "options"), cases)


def begin(program, options, directory):
    if shutil.which(program.needs) is None:
        pytest.skip(f"needs {program.needs}")
    return start(program.command, cwd=directory, env={"TERM": "xterm"}, grace=0.2, **options)


@sees_waits
@each_of(AT_A_PROMPT)
def test_a_prompt_is_input(program, options, tmp_path):
    with begin(program, options, tmp_path) as process:
        step = process.settle_sync(GENEROUS)
        assert (step.reason, step.result) == ("input", None), step.text
        process.send_sync(program.answer) if program.answer else process.close_stdin()
        step = process.settle_sync(GENEROUS)
        assert step.reason == "exited" and step.result.ok, step.text


@linux_only
@pytest.mark.parametrize("options", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("program", NOT_AT_A_PROMPT.values(), ids=NOT_AT_A_PROMPT)
def test_nothing_else_is(program, options, tmp_path):
    with begin(program, options, tmp_path) as process:
        process.expect_sync("up", timeout=GENEROUS)
        assert process.settle_sync(0.15).reason == "running"


@sees_waits
@each_of(ANSWERED)
def test_nor_is_a_prompt_that_has_been_answered(program, options, tmp_path):
    with begin(program, options, tmp_path) as process:
        assert process.settle_sync(GENEROUS).reason == "input"
        process.send_sync("y\n")
        text = ""
        while "up" not in text:
            step = process.settle_sync(0.1)
            text += step.text
            assert step.reason == "running"
        assert process.settle_sync(0.1).reason == "running"


@sees_waits
@pytest.mark.parametrize(
    "wait",
    [
        "select.select([0], [], [], 0.1)",
        "waiter = select.poll(); waiter.register(0, 1); waiter.poll(100)",
        "waiter = select.epoll(); waiter.register(0, 1); waiter.poll(0.1)",
    ],
)
def test_nor_is_a_brief_wait_on_the_way_out(wait):
    """vim waits like this for its terminal's answers as it quits."""
    code = f"import select; input(); print(end='Saved: ', flush=True); {wait}"
    with start(python(code), pty=True) as process:
        assert process.settle_sync(GENEROUS).reason == "input"
        process.send_sync("\n")
        assert process.settle_sync(GENEROUS).reason == "exited"


@sees_waits
def test_a_splice_waits_for_input_only_while_it_has_room_to_write():
    code = "import os; _, pipe = os.pipe()\nwhile True: print(os.splice(0, pipe, 9), flush=True)"
    with start(python(code), stdin=PIPE) as process:
        assert process.settle_sync(GENEROUS).reason == "input"
        assert process.tree()[0].waiting_for == "input"
        while process.settle_sync(0.3).reason == "input":
            process.send_sync("x")  # Each takes one of the pipe's 16 pages.
        eventually(lambda: process.tree()[0].waiting_for == "pipe")


@pytest.mark.parametrize("options", INPUTS.values(), ids=INPUTS)
def test_on_no_system_is_a_sleep_taken_for_a_prompt(options):
    with start(["sleep", "50"], **options) as process:
        assert process.settle_sync(GENEROUS, quiet=0.2).reason == "quiet"


@linux_only
def test_a_terminal_that_always_seems_to_be_read_is_not_believed(monkeypatch):
    """So it is under gVisor, which also hides every system call."""
    from cuprum._system.posix import keyboard
    from cuprum._system.processes import waits

    monkeypatch.setattr(keyboard, "_is_being_read", lambda terminal: True)
    monkeypatch.setattr(waits, "read", lambda path: None)
    with start(["sleep", "50"], pty=True) as process:
        assert process.settle_sync(GENEROUS, quiet=0.2).reason == "quiet"


@sees_waits
@pytest.mark.parametrize("options", INPUTS.values(), ids=INPUTS)
def test_each_answer_has_all_its_output(options):
    with start(shell('while read n; do seq "$n" | cat; done'), **options) as process:
        for count in (1, 20000, 3, 500) * 4:
            process.send_sync(f"{count}\n")
            step = process.settle_sync(GENEROUS, limit=200_000)
            assert step.reason == "input"
            assert step.text == "".join(f"{n + 1}\n" for n in range(count))


@sees_waits
@every_way
async def test_a_conversation(start):
    script = "printf '\\033[1mName?\\033[0m '; read x; echo hi $x; echo oops >&2; exit 3"
    async with start(shell(script), stdin=PIPE) as process:
        assert await process.settle(GENEROUS) == cuprum.Settled("input", "Name? ", None)
        assert await process.settle(GENEROUS) == cuprum.Settled("input", "", None)
        await process.send("Ada\n")
        step = await process.settle(None)
        assert step.reason is cuprum.SettleReason.EXITED and step.text == "hi Ada\noops\n"
        assert step.result.returncode == 3 and (await process.settle(0)).text == ""
        assert process.read_available().endswith(b"hi Ada\n")


@sees_waits
def test_a_shell_with_a_sleeping_job_is_at_its_prompt():
    with start(shell("sleep 50 & read x"), pty=True) as process:
        assert process.settle_sync(GENEROUS).reason == "input"


@sees_waits
@pytest.mark.permissions
def test_a_program_that_hides_what_it_does_is_seen_to_read_its_terminal():
    code = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); input(); time.sleep(50)"
    with start(python(code), pty=True) as process:
        assert process.settle_sync(GENEROUS).reason == "input"
        process.send_sync("\n")
        assert process.settle_sync(0.3).reason == "running"


@pytest.mark.parametrize("where", ["portable", "via"])
def test_where_waits_cannot_be_seen_it_is_quiet(where, monkeypatch):
    if where == "portable":
        portable.switch_off(monkeypatch)
    via = Via(["env"]) if where == "via" else None
    with start(shell("printf 'Go? '; read x; echo $x"), stdin=PIPE, via=via) as process:
        steps = [process.settle_sync(GENEROUS, quiet=0.3)]
        while not steps[-1].text:
            steps.append(process.settle_sync(GENEROUS, quiet=0.3))
        assert (steps[-1].reason, steps[-1].text) == ("quiet", "Go? ")
        process.send_sync("yes\n")
        assert process.settle_sync(GENEROUS).text == "yes\n"


def test_in_the_simulator():
    script = Script().out("a\n").work(100).sleep(3600).out("Go? ").expect("y").sleep(5).exit(2)
    with simulate() as world:
        world.on("x", script=script)
        with start(["x"], stdin=PIPE) as process:
            assert process.settle_sync(50, quiet=10) == cuprum.Settled("running", "a\n", None)
            assert process.settle_sync(None, quiet=10).reason == "quiet" and 110 <= world.now < 115
            assert process.settle_sync(None) == cuprum.Settled("input", "Go? ", None)
            assert 3700 <= world.now < 3700.1
            process.send_sync("y")
            assert process.settle_sync(None).result.returncode == 2


def texts_of(script, count, **options):
    """One text for each second, which falls between two of the script's."""
    with simulate() as world:
        world.on("x", script=script)
        with start(["x"], **options) as process:
            return [process.settle_sync(1 if n else 0.5).text for n in range(count)]


def test_no_half_of_a_character_an_escape_or_a_secret_is_shown():
    script = Script()
    for byte in "é\x1b[31mhunter2\x1b]0;title\x07!hun".encode():
        script = script.out(bytes([byte])).sleep(1)
    assert "".join(texts_of(script.out("t"), 40, env={"A": Secret("hunter2")})) == "é***!hunt"


def test_a_prompt_that_ends_as_a_secret_begins_is_whole_and_shown_once():
    with simulate() as world:
        world.on("x", script=Script().out("Path").expect("\n").out("s: hunter2"))
        with start(["x"], stdin=PIPE, env={"A": Secret("hunter2")}) as process:
            assert process.settle_sync(None).text == "Path"
            process.send_sync("\n")
            assert process.settle_sync(None).text == "s: ***"


def test_a_flood_is_cut_with_a_mark_and_holds_nothing_up():
    with start(shell("seq 4000000; echo end")) as process:
        step = process.settle_sync(GENEROUS * 4, limit=100)
    assert step.reason == "exited" and len(step.text) <= 100
    assert step.text.startswith("1\n2\n") and step.text.endswith("4000000\nend\n")
    head, _, rest = step.text.partition("\n[... ")
    size, _, tail = rest.partition(" bytes omitted ...]\n")
    assert len(head) + int(size) + len(tail) == 30888896 + 4


def test_what_was_dropped_between_two_calls_is_marked():
    with start(shell("read x; seq 4000000"), stdin=PIPE) as process:
        process.settle_sync(0)
        process.send_sync("\n")
        process.wait_sync()
        text = process.settle_sync(0).text
    assert "bytes omitted" in text and text.endswith("\n4000000\n")


def test_mistakes_are_refused_and_a_cancelled_call_loses_nothing():
    async def main():
        async with start(shell("echo a; sleep 50")) as process:
            with pytest.raises(ValueError, match="limit"):
                await process.settle(1, limit=-1)
            first = asyncio.ensure_future(process.settle(None))
            await process.ready(line="a", timeout=GENEROUS)
            await asyncio.sleep(0.05)
            with pytest.raises(RuntimeError, match="another thread or task"):
                await process.settle(0)
            first.cancel()
            await asyncio.wait([first])
            assert (await process.settle(0)).text == "a\n"

    asyncio.run(main())


@sees_waits
def test_a_process_that_ends_while_it_is_looked_at_is_no_error(monkeypatch):
    """Linux then lists no thread for it, though its directory is still there."""

    def listdir(path, real=os.listdir):
        return [] if str(path).endswith("/task") else real(path)

    with start(["cat"], pty=True) as process, monkeypatch.context() as patch:
        patch.setattr(os, "listdir", listdir)
        assert process.settle_sync(0.1).reason == "running"
