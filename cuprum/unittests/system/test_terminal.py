"""``terminal=True``, with the interpreter under a real pseudo-terminal, and then ``pty``."""

import fcntl
import os
import select
import subprocess
import termios
import textwrap
from contextlib import contextmanager

import pytest

from cuprum import PIPE, Pty, run_sync, shell, start
from cuprum._system.posix import pipes
from cuprum.testing import Script
from cuprum.unittests.support import (
    GENEROUS,
    HOST_CALLS,
    alive,
    eventually,
    host_argv,
    in_time,
    program,
    run_host,
)


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.screen = descriptor, ""

    def expect(self, text):
        while text not in self.screen:
            assert select.select([self.descriptor], [], [], GENEROUS)[0], self.screen
            self.screen += os.read(self.descriptor, 4096).decode()

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def echoes(self):
        return bool(termios.tcgetattr(self.descriptor)[3] & termios.ECHO)


@contextmanager
def on_a_terminal(argv):
    ours, theirs = os.openpty()
    with subprocess.Popen(
        argv,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as host:
        try:
            yield Terminal(ours)
            assert host.wait(GENEROUS) == 0
        finally:
            host.kill()
            os.close(ours)
            os.close(theirs)


def test_a_prompt_on_dev_tty(host_call):
    code = """
        ask = shell("printf 'name? ' >/dev/tty; read name </dev/tty; echo $name")
        print("got", call(ask | cmd("cat"), terminal=True, stdout=CAPTURE).stdout)
        call(shell("test -t 0 -a -t 1 -a -t 2"), terminal=True)
    """
    with on_a_terminal(host_argv(host_call + textwrap.dedent(code))) as terminal:
        terminal.expect("name? ")
        terminal.type("Ada\n")
        terminal.expect("got Ada")


def test_our_own_handle_on_it_does_not_replace_a_closed_stdin():
    code = """
        os.close(0)
        with start(["sleep", 30], terminal=True):
            print("stdin is a terminal:", os.isatty(0))
    """
    with on_a_terminal(host_argv(code)) as terminal:
        terminal.expect("stdin is a terminal: False")


@pytest.mark.parametrize("way", HOST_CALLS)
def test_ctrl_c_reaches_the_child_once_and_then_the_caller(way):
    child = program("system/count_interrupts")
    with on_a_terminal(program("system/interrupted_on_a_terminal", way, *child)) as terminal:
        terminal.expect("up")
        terminal.type("\x03")
        terminal.expect("interrupts: 1\r\ncaller sent 0")


@pytest.mark.parametrize("way", HOST_CALLS)
def test_a_timeout_ends_the_tree_spares_the_callers_group_and_restores_echo(way):
    with on_a_terminal(program("system/prompt_that_times_out", way)) as terminal:
        terminal.expect("Password:")
        assert not terminal.echoes()
        terminal.expect("sibling None")
        assert terminal.echoes() and not any(map(alive, terminal.screen.split()[:2]))
        terminal.type("\n")


def test_it_works_without_a_terminal_and_stops_leftover_jobs():
    code = """
        os.setsid()
        script = shell("sleep 30 >/dev/null 2>&1 & echo $!")
        run_sync(script, terminal=True, drain=0.05, leftovers="group")
    """
    assert not alive(*run_host(code))


def test_the_size_and_the_modes_of_a_pty(run):
    assert run(["stty", "size"], pty=Pty(50, 132)).stdout == "50 132\r\n"
    assert run(["cat"], pty=Pty(echo=True), input="a\n").stdout == "a\r\na\r\n"
    data = bytes(range(256)) * 40
    script = f"head -c {len(data)}; stty min 0 time 1; cat"
    assert run(shell(script), pty=Pty(raw=True), input=data, timeout=30).stdout_bytes == data


@pytest.mark.parametrize("mistake", [{"rows": 0}, {"columns": 65536}, {"echo": 1}, {"raw": None}])
def test_mistakes_in_a_pty(mistake):
    with pytest.raises((TypeError, ValueError), match=next(iter(mistake))):
        Pty(**mistake)


def test_a_simulated_pty(cuprum_world):
    for pty, ending in ((Pty(), b"\r\n"), (Pty(raw=True), b"\n")):
        with start(Script().out("\n").hang().command(), pty=pty) as process:
            process.resize(1, 1)
            assert process.read_available() == ending
    with pytest.raises(ValueError, match=r"echo=True\) is not simulated"):
        start(Script().command(), pty=Pty(echo=True)).__enter__()


def test_resize_tells_the_child_and_comes_before_later_input():
    script = "trap 'echo winch' WINCH; echo up; until read x; do :; done; stty size"
    with start(shell(script), pty=True, stdin=PIPE, timeout=30) as process:
        process.expect_sync("up\r\n", timeout=30)
        with pytest.raises(ValueError, match="rows"):
            process.resize(0, 80)
        process.resize(30, 100)
        process.send_sync("\n")
        assert sorted(process.lines()) == ["30 100", "winch"]
    process.resize(1, 1)


@pytest.mark.parametrize("length", [4095, 4096, 5000, 8190])
def test_a_line_longer_than_a_terminal_holds_arrives_whole(run, length):
    line = "x" * length
    byte_by_byte = shell("read a; read b; read c; echo ${#a} ${#b} ${#c}")
    result = run(byte_by_byte, pty=True, input=f"{line}\n{line}\r{line}", timeout=30)
    assert result.stdout == f"{length} {length} {length}\r\n"
    assert run(["cat"], pty=True, input=iter(line), timeout=30).stdout == line


def test_the_end_of_input_reaches_a_slow_reader(run):
    for ending in ("", "half a line"):
        text = "a line.\n" * 1728 + ending
        assert int(run(shell("sleep .2; wc -c"), pty=True, input=text, timeout=9).stdout) == len(
            text
        )


@pytest.mark.parametrize("room", [0, 1])
def test_also_if_the_terminal_is_full_just_then(room, monkeypatch):
    def write(end, data, real=pipes._write):
        if data[0] == 4 and answers:
            return real(end, data[: answers.pop()])
        return real(end, data)

    answers = [0, 0, room]
    monkeypatch.setattr(pipes, "_write", write)
    assert run_sync(["cat"], pty=True, input="half", timeout=9).stdout == "half" and not answers


def test_output_survives_a_system_that_discards_it_at_the_last_close(run, monkeypatch, tmp_path):
    """As macOS does, to a supervisor that is too busy to read before the child has closed."""

    def read(end, buffers, real=os.readv):
        if os.isatty(end) and not held_back:
            held_back.append(eventually(closed.exists))
            terminal = select.poll()
            terminal.register(end, 0)
            if terminal.poll(0):  # It has been hung up, so no copy of the slave is left.
                termios.tcflush(end, termios.TCIFLUSH)
            closed.unlink()
        return real(end, buffers)

    held_back, closed = [], tmp_path / "closed"
    monkeypatch.setattr(os, "readv", read)
    # On macOS the exit itself waits for the read, and here a loop has to.
    wait = 'for _ in $(seq 3000); do test -e "$1" || break; sleep 0.01; done'
    script = shell(f'echo last words; exec <&- >&- 2>&-; touch "$1"; {wait}', closed)
    result = run(script, pty=True, drain=9)
    assert (result.stdout, result.truncated, held_back) == ("last words\r\n", False, [True])


def test_our_copy_of_the_slave_never_delays_the_end(run):
    with in_time():
        assert not run(shell("sleep .05") | shell("echo a"), pty=True, drain=30).truncated
        assert not run(["true"], pty=True, drain=30).truncated
