"""Input, output, files and sinks."""

import gc
import gzip
import io
import os
import stat
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import DEVNULL, INHERIT, STDOUT, CommandFailed, File, Keep, SpawnError, cmd, shell
from cuprum.unittests.support import (
    SOON,
    alive,
    eventually,
    host_argv,
    in_time,
    program,
    python,
    run_host,
)

BOTH = shell("echo out; echo err >&2")
MEGABYTE = bytes(range(256)) * 4096


def test_a_megabyte_through_cat(every_run):
    assert every_run(["cat"], input=MEGABYTE, timeout=30).stdout_bytes == MEGABYTE


def test_a_child_that_leaves_its_input_keeps_its_own_code(every_run):
    assert every_run(shell("exit 3"), input=MEGABYTE, check=False).returncode == 3


def test_output_that_is_not_utf8(run):
    result = run(["printf", r"a\377\r\nb "])
    assert (result.stdout, result.stdout_bytes) == ("a\ufffd\r\nb ", b"a\xff\r\nb ")


def test_strict_decoding_does_not_hide_the_runs_error(run):
    with pytest.raises(CommandFailed) as caught:
        run(shell(r"printf '\377' | tee /dev/stderr; exit 1"), errors="strict")
    with pytest.raises(UnicodeDecodeError):
        _ = caught.value.result.stdout


@pytest.mark.parametrize("kind", [list, iter])
def test_text_input_is_encoded_as_one_stream(run, kind):
    result = run(["cat"], input=kind(["é", "", "ü"]), encoding="utf-16")
    assert (result.stdout_bytes, result.stdout) == ("éü".encode("utf-16"), "éü")


def test_an_endless_iterator_is_drawn_no_faster_than_it_is_read(run):
    drawn = []

    def endless():
        while True:
            drawn.append(1)
            yield b"x" * 65536

    assert run(shell("sleep .2; head -c 5"), input=endless()).stdout == "xxxxx"
    assert len(drawn) < 64


def test_many_small_pieces(run):
    assert run(["wc", "-l"], input=(f"{n}\n" for n in range(50_000))).stdout.strip() == "50000"


def test_async_input(loop):
    async def pieces(hang):
        yield "a"
        await anyio.sleep(30 if hang else 0)
        yield b"b"

    async def broken():
        yield "a"
        raise LookupError

    async def main():
        assert (await cuprum.run(["cat"], input=pieces(False))).stdout == "ab"
        with in_time(), pytest.raises(cuprum.TimeoutExpired):
            await cuprum.run(["cat"], input=pieces(True), timeout=0.1)
        with pytest.raises(LookupError):
            await cuprum.run(["cat"], input=broken())
        async with cuprum.start(["cat"], input=pieces(False)) as process:
            assert [line async for line in process.lines()] == ["ab"]

    loop(main)


def test_stdin_from_a_path_and_from_a_file_that_was_partly_read(run, tmp_path):
    (path := tmp_path / "in put").write_text("header\nbody\n")
    assert run(["cat"], stdin=path).stdout == "header\nbody\n"
    with path.open() as file:
        file.readline()
        assert run(["cat"], stdin=file).stdout == "body\n"


def test_stdin_is_empty_by_default():
    assert run_host("os.dup2(os.pipe()[0], 0); print(run_sync(['cat'], timeout=10).ok)") == ["True"]


def test_named_destinations(run, capfd):
    assert run(shell("echo 1; echo 2 >&2; echo 3"), stderr=STDOUT).stdout == "1\n2\n3\n"
    assert run(BOTH, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout == "out\nerr\n"
    quiet = run(BOTH, stdout=DEVNULL, stderr=subprocess.DEVNULL)
    assert (quiet.stdout, quiet.stderr, *capfd.readouterr()) == ("", "", "", "")
    run(BOTH, stdout=INHERIT, stderr=INHERIT)
    assert capfd.readouterr() == ("out\n", "err\n")


def test_files(run, tmp_path):
    (path := tmp_path / "out put").write_text("old and long")
    run(BOTH, stdout=path)
    run(BOTH, stdout=File(path, append=True), stderr=STDOUT)
    assert path.read_text() == "out\nout\nerr\n"


def test_an_atomic_file_is_replaced_only_by_a_success(run, tmp_path):
    (real := tmp_path / "real").write_text("good")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    run(shell("echo half; exit 1"), stdout=File(link, atomic=True), check=False)
    assert real.read_text() == "good"
    run(["tr", "a-z", "A-Z"], stdin=real, stdout=File(link, atomic=True))
    assert (real.read_text(), stat.S_IMODE(real.stat().st_mode)) == ("GOOD", 0o640)
    assert link.is_symlink() and sorted(os.listdir(tmp_path)) == ["link", "real"]


def test_a_commit_that_fails_is_no_success(run, tmp_path, seen):
    with pytest.raises(IsADirectoryError):
        run(["mkdir", tmp_path / "x"], stdout=File(tmp_path / "x", atomic=True))
    assert not seen[-1].result.ok and os.listdir(tmp_path) == ["x"]


def script(directory, content):
    (path := directory / "script").write_bytes(content)
    path.chmod(0o755)
    return [path]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda d: (["no-such-program"], {}), "not found in PATH"),
        (lambda d: (["ls -l"], {}), "each argument separately"),
        (lambda d: ([d / "absent"], {}), "does not exist"),
        (lambda d: ([d], {}), "not a file"),
        (lambda d: (os.mkfifo(d / "fifo", 0o755) or [d / "fifo"], {}), "not a file"),
        (lambda d: ([d / "kept"], {}), "not executable"),
        (lambda d: (script(d, b"#!/no/such/sh\n"), {}), "interpreter '/no/such/sh'"),
        (lambda d: (script(d, b"#!/bin/sh\r\ntrue\r\n"), {}), "Windows line endings"),
        (lambda d: (script(d, b"\xef\xbb\xbf#!/bin/sh\n"), {}), "byte-order mark"),
        (lambda d: (script(d, b"true\n"), {}), "does not start with a #! line"),
        (lambda d: (["echo", "x" * 3_000_000], {}), "too long"),
        (lambda d: (["true"], {"cwd": d / "absent"}), "working directory .* does not exist"),
        (lambda d: (["true"], {"cwd": d / "kept"}), "is not a directory"),
        (lambda d: (["true"], {"stdin": d / "absent"}), "as stdin"),
        (lambda d: (["true"], {"stdin": d}), "as stdin"),
        (lambda d: (["true"], {"stderr": d / "absent" / "log"}), "as stderr"),
        (lambda d: (["true"], {"stderr": File(d, atomic=True)}), "regular file"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_touches_no_file(tmp_path, mistake, words):
    (kept := tmp_path / "kept").write_text("precious")
    target, options = mistake(tmp_path)
    for stdout in (kept, tmp_path / "new", cuprum.CAPTURE):
        with pytest.raises(SpawnError, match=words):
            cuprum.run_sync(target, stdout=stdout, check=False, **options)
    assert kept.read_text() == "precious" and not (tmp_path / "new").exists()


def test_a_directory_in_path_does_not_hide_the_program_of_its_name(tmp_path):
    (tmp_path / "echo").mkdir()
    path = f"{tmp_path}:{os.environ['PATH']}"
    assert cuprum.run_sync(["echo", "found"], env={"PATH": path}).stdout == "found\n"


@pytest.mark.parametrize("other", ["stdin", "stderr"])
def test_one_file_cannot_serve_twice(tmp_path, other):
    (kept := tmp_path / "kept").write_text("precious")
    with pytest.raises(SpawnError, match="is also"):
        cuprum.run_sync(["cat"], stdout=kept, **{other: kept})
    assert kept.read_text() == "precious"


def test_a_fifo_waits_for_its_other_end(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with cuprum.start(shell('sleep .1; cat "$1"; echo back >"$1"', fifo)) as peer:
        cuprum.run_sync(["echo", "there"], stdout=fifo, timeout=20)
        assert next(peer.lines()) == "there"
        assert cuprum.run_sync(["cat"], stdin=fifo, timeout=20).stdout == "back\n"


def test_writable_objects(run, tmp_path):
    text, binary = io.StringIO(), io.BytesIO()
    assert run(shell("echo é; echo é >&2"), stdout=text, stderr=binary).stdout == ""
    assert (text.getvalue(), binary.getvalue()) == ("é\n", "é\n".encode())
    with (tmp_path / "log").open("w") as file:
        file.write("first\n")
        run(BOTH, stdout=file)
    assert (tmp_path / "log").read_text() == "first\nout\n"
    with gzip.open(tmp_path / "z", "wb") as packed:  # It has a fileno, which must not be used.
        run(BOTH, stdout=packed)
    assert gzip.decompress((tmp_path / "z").read_bytes()) == b"out\n"


def test_a_sink_that_fails_ends_the_run_and_commits_nothing(run, tmp_path, seen):
    class Full:
        def write(self, data):
            time.sleep(0.1)  # The child may well be done by now.
            raise OSError("disk full")

    for target in (BOTH, shell("echo out; sleep 30")):
        with in_time(), pytest.raises(OSError, match="disk full"):
            run(target, stdout=Full(), stderr=File(tmp_path / "log", atomic=True))
        assert seen[-1].result.outcome is cuprum.Outcome.FAILED and not os.listdir(tmp_path)


def test_echo_to_a_stream_without_a_descriptor(run, capsys):
    assert run(BOTH, echo=True).stdout == "out\n"
    assert capsys.readouterr() == ("out\n", "err\n")


@pytest.mark.parametrize("buffering", [0, -1])
def test_echo_to_a_slow_non_blocking_stdout(run, monkeypatch, buffering):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    received = []

    def read_slowly():
        while data := os.read(read_end, 30_000):
            received.append(data)
            time.sleep(0.001)

    reader = threading.Thread(target=read_slowly)
    reader.start()
    with io.TextIOWrapper(open(write_end, "wb", buffering), "utf-8") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        result = run(["cat"], input=MEGABYTE * 3, echo=True)
        assert not os.get_blocking(write_end)
    reader.join()
    os.close(read_end)
    assert b"".join(received) == result.stdout_bytes == MEGABYTE * 3


def test_the_deadline_holds_for_the_tree_while_a_sink_is_stuck(run, monkeypatch):
    class Stuck(io.StringIO):
        def write(self, text):
            if not self.tell():
                eventually(lambda: not alive(text.split()[0]))
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", Stuck())
    with pytest.raises(cuprum.TimeoutExpired) as caught:
        run(shell("echo $$; yes"), echo=True, timeout=SOON)
    assert sys.stdout.getvalue() == caught.value.stdout
    assert len(caught.value.stdout) < 10_000_000


def test_on_line_is_called_in_the_callers_thread(run):
    lines = []
    run(
        shell("printf 'a\\r\\nb'; sleep .05; echo c >&2"),
        on_line=lambda line: lines.append((line, threading.current_thread())),
    )
    assert sorted(lines) == [(line, threading.current_thread()) for line in "abc"]


def test_a_line_past_the_limit_is_an_error_even_under_keep(run):
    with pytest.raises(cuprum.OutputLimitExceeded, match="line longer than max_output=100"):
        run(["echo", "x" * 101], on_line=print, keep=Keep(), max_output=100)


def test_the_limit_is_exact_and_covers_all_of_stderr(run):
    assert run(["printf", "12345"], max_output=5).stdout == "12345"
    with pytest.raises(cuprum.OutputLimitExceeded):
        run(shell("printf 123 >&2") | shell("printf 456 >&2"), max_output=5, check=False)


@pytest.mark.parametrize(
    ("keep", "kept", "dropped"),
    [(Keep(2, 3), "01789", 5), (Keep(tail=4), "6789", 6), (Keep(), "", 10), (Keep(8, 8), None, 0)],
)
def test_keep(keep, kept, dropped):
    result = cuprum.run_sync(
        shell("for n in 012 3 456789; do printf $n; sleep .01; done"), keep=keep
    )
    assert result.stdout == ("0123456789" if kept is None else kept)
    assert (result.dropped, result.truncated, result.ok) == (dropped, dropped > 0, True)


def test_a_flood_costs_bounded_memory():
    # By way of a shell, since a child's peak starts at its parent's size.
    argv = program("io/flood")
    dropped, ran_on, peak = cuprum.run_sync(shell('"$@"; true', *argv)).stdout.split()
    assert (dropped, ran_on) == ("999999980", "True")
    assert int(peak) * (1 if sys.platform == "darwin" else 1024) < 120_000_000


def test_json(run):
    assert run(["printf", '\ufeff{"a": [1]}\r\n']).json() == {"a": [1]}
    with pytest.raises(ValueError, match="truncated"):
        run(["printf", '{"a": [1]}'], keep=Keep(head=4)).json()
    with pytest.raises(ValueError, match=r"^Expecting"):
        run(["true"]).json()


AWKWARD = [
    "a b",
    "'\"",
    "$(touch x) `y` $Z *",
    "line\nbreak",
    b"\xff\xfe",
    "日本語",
    "",
    "-n",
    7,
    0.5,
]


@pytest.mark.parametrize("via_shell", [False, True])
def test_arguments_arrive_byte_for_byte(run, via_shell):
    show = shell('printf "%s\\0" "$@"') if via_shell else cmd("printf", "%s\\0")
    expected = [word if isinstance(word, bytes) else str(word).encode() for word in AWKWARD]
    assert run(show(*AWKWARD, Path("p q"))).stdout_bytes.split(b"\0") == [*expected, b"p q", b""]


def test_a_pseudo_terminal(run):
    code = """
        import os
        print(*map(os.isatty, range(3)), repr(open(0).read()), file=open("/dev/tty", "w"))
    """
    assert run(python(code), pty=True, input="typed").stdout == "True True True 'typed'\r\n"
    assert run(BOTH, pty=True).stdout == "out\r\nerr\r\n"
    assert run(["cat"], pty=True, timeout=20).stdout == ""
    assert run(cmd("echo", "a") | shell("cat; test -t 1"), pty=True).stdout == "a\r\n"


def test_a_pseudo_terminal_relayed_to_a_file_and_timed_out(run, tmp_path):
    with pytest.raises(cuprum.TimeoutExpired):
        run(shell("test -t 1 && echo tty; sleep 30"), pty=True, stdout=tmp_path / "o", timeout=SOON)
    assert (tmp_path / "o").read_bytes() == b"tty\r\n"


def test_a_password_prompt_fails_at_once_without_a_terminal(run):
    assert not run(shell("read x </dev/tty"), check=False, timeout=20).ok


@pytest.mark.parametrize("options", [{}, {"input": iter([""])}, {"on_line": len}])
def test_output_is_freed_with_its_result_and_not_by_the_collector(options):
    gc.disable()
    tracemalloc.start()
    try:
        cuprum.run_sync(["head", "-c", 20_000_000, "/dev/zero"], **options)
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 5_000_000)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_child_that_closes_its_pseudo_terminal_is_not_hung_up_on(run):
    assert run(shell("exec <&- >&- 2>&-; sleep 0.2"), pty=True).ok


def test_the_hosts_own_streams_may_be_swapped():
    code = 'run_sync(shell("echo out; echo err >&2"), stdout=2, stderr=1)'
    done = subprocess.run(host_argv(code), capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("err\n", "out\n")
