"""A pseudo-terminal behaves as one with a person at it, and can be handed to a real person."""

import os
import re
import signal
import termios

import pytest

from cuprum import PIPE, Pty, run_sync, shell, shell_session, start
from cuprum.testing import Script, simulate
from cuprum.unittests.live.ways import each_way
from cuprum.unittests.support import GENEROUS, bare_program, eventually, program, python
from cuprum.unittests.terminals import on_a_new_terminal


@each_way
async def test_a_live_terminal_takes_input_unless_it_was_given_some(start):
    async with start(["cat"], pty=True) as process:
        assert await process.request("a", timeout=GENEROUS) == "a"
    async with start(["cat"], pty=True, input="b\n") as process:
        assert (await process.wait()).stdout == "b\r\n"


@each_way
async def test_an_answer_survives_a_program_that_discards_input_after_its_prompt(start):
    async with start(bare_program("live/discard_input"), pty=True) as process:
        for _ in range(6):
            await process.expect("Password: ", timeout=GENEROUS)
            await process.send("word\n")
            assert (await process.expect("fine", "lost", timeout=GENEROUS)).index == 0


def test_expect_matches_through_escape_sequences_however_they_arrive():
    text = "a\x1b[0m--\x1b[1mMore\x1b[m--\x1b[K 4\x1b[1m2\n--\x1b[1mMore--"
    for size in (1, 3, 100):
        script = Script()
        for at in range(0, len(text), size):
            script = script.out(text[at : at + size]).sleep(1)
        with simulate() as world:
            world.on("x", script=script)
            with start(["x"]) as process:
                assert process.expect_sync("--More--", timeout=99).before == "a\x1b[0m"
                assert process.read_until_sync(" ", timeout=99) == "\x1b[K "
                assert process.expect_sync(re.compile(r"(\d+)\n"), timeout=99).match[1] == "42"
                with pytest.raises(EOFError):
                    process.read_until_sync("--More--", timeout=99)
                assert process.expect_sync("\x1b[1m", timeout=99).before == "--"


@pytest.mark.parametrize(
    ("pty", "words", "answer"),
    [
        (True, ["raw", "\x1b[6n"], "\x1b[1;1R"),
        (True, ["raw", "a\x1b", "[6", "n"], "\x1b[1;1R"),
        (Pty(50, 132), ["raw", "\x1b[999;999H", "\x1b[6n"], "\x1b[50;132R"),
        (True, ["raw", "\x1b[c\x1b[5n\x1b[>c"], "\x1b[?1;2c\x1b[0n\x1b[>0;0;0c"),
        (True, ["lines", "\x1b[6n"], "none"),
        (Pty(raw=True), ["raw", "\x1b[6n"], "none"),
    ],
)
def test_the_queries_of_a_program_in_raw_mode_are_answered(pty, words, answer, tmp_path):
    patience = 0.3 if answer == "none" else GENEROUS
    asker = bare_program("live/query_the_terminal", patience, *words)
    with start(asker, pty=pty, stderr=tmp_path / "answer") as process:
        process.wait_sync()
    assert (tmp_path / "answer").read_text() == answer


def test_an_answer_does_not_spoil_the_next_line():
    with start(shell("printf '\\033[6n?'; read x; echo \"[$x]\""), pty=True) as process:
        process.expect_sync("?", timeout=GENEROUS)
        assert process.request_sync("a", timeout=GENEROUS).endswith("[a]")


def test_the_hosts_size_is_not_inherited(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    size, wide = python("import shutil; print(shutil.get_terminal_size()[0])"), Pty(columns=132)
    assert run_sync(size, pty=wide).stdout == "132\r\n"
    assert run_sync(size, pty=wide, env={"COLUMNS": "70"}).stdout == "70\r\n"
    with shell_session(pty=wide) as sh:
        assert [sh.run_sync("printenv COLUMNS || :").stdout for _ in range(2)] == ["", ""]


@pytest.fixture
def user():
    with on_a_new_terminal(program("live/interact")) as (terminal, host):
        terminal.expect("early ***")
        terminal.host = host
        yield terminal


def test_interact_passes_keys_and_ctrl_c_and_the_size_on(user):
    user.type("abc\r")
    user.expect("got abc")
    user.type("\x03")
    user.expect("interrupted")
    termios.tcsetwinsize(user.descriptor, (33, 111))
    user.expect("size=33x111.")
    user.type("end\r")
    assert user.value_of("back0") == "3" and user.echoes()


def test_the_escape_key_or_an_exception_takes_it_back_with_the_modes_restored(user):
    assert not user.echoes()
    user.type("ab\x1d")
    assert user.value_of("back0") == "None" and user.echoes()
    user.type("\n")
    eventually(lambda: not user.echoes())
    user.type("c\r")
    user.expect("got abc")
    os.kill(user.host.pid, signal.SIGUSR1)
    assert user.value_of("back1") == "boom"
    modes = termios.tcgetattr(user.descriptor)
    assert modes[3] & termios.ECHO and modes[3] & termios.ICANON and modes[1] & termios.OPOST


def test_interact_is_refused_by_name_where_it_cannot_work(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with start(["cat"], stdin=PIPE) as process, pytest.raises(ValueError, match="with pty"):
        process.interact()
    with start(["cat"], pty=True) as process:
        with pytest.raises(ValueError, match="escape must be"):
            process.interact("ab")
        with pytest.raises(ValueError, match="a terminal as this program's stdin"):
            process.interact()
    with simulate() as world:
        world.on("cat", script=Script().hang())
        with start(["cat"], pty=True) as process, pytest.raises(ValueError, match="simulated"):
            process.interact()
