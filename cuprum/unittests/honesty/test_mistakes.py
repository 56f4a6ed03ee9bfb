"""What would lose data without a word is refused, before anything starts."""

import gzip
import io
import os
from pathlib import Path

import pytest

import cuprum
from cuprum import CAPTURE, File, Job, Retry, SpawnError, as_file, cmd, run_many_sync, shell

TEE, TOUCH = cmd("tee", "copy"), cmd("touch", "started")
FUNCTION = cuprum.transform(iter)


@pytest.mark.parametrize("name", ["stdout", "stderr", "stdin", "input"])
@pytest.mark.parametrize("command", [TEE, TEE | TEE, FUNCTION], ids=["one", "pipeline", "function"])
def test_a_command_in_place_of_a_stream_suggests_a_pipe(run, name, command):
    for value in [command, [CAPTURE, command]] if name in ("stdout", "stderr") else [command]:
        with pytest.raises(TypeError, match=rf"^{name} cannot be a command.* \|$"):
            run(TOUCH, **{name: value})
    assert os.listdir() == []


def test_a_command_in_place_of_a_callback_is_refused():
    with cuprum.start(["sleep", 30]) as process:
        for mistake in (
            lambda: cuprum.run_sync(TOUCH.replace(stderr=TEE)),
            lambda: cuprum.run_sync(TOUCH, on_line=TEE),
            lambda: run_many_sync([TOUCH], on_result=TEE),
            lambda: cuprum.scope(observe=TEE).__enter__(),
            lambda: Retry(2, when=TEE),
            lambda: cuprum.transform(TEE),
            lambda: process.ready_sync(probe=cmd("false"), timeout=5),
        ):
            with pytest.raises(TypeError, match="command"):
                mistake()
    assert os.listdir() == []


def generator(data):
    yield data


class AsyncCallable:
    async def __call__(self, data):
        pass


OURS = [File, cuprum.Line, cuprum.Secret, cmd, as_file, as_file("x"), cuprum.Secret("x"), Job(TEE)]
OURS += [cuprum.Keep(1), cuprum.Pty(), Retry(2), cuprum.Limits(), cuprum.Outcome.FAILED]


@pytest.mark.parametrize("value", [*OURS, generator, AsyncCallable()], ids=lambda _: "")
def test_nothing_else_that_would_swallow_output_passes_for_a_sink(value):
    for name in ("stdout", "on_line"):
        with pytest.raises(TypeError, match=f"^{name}"):
            cuprum.run_sync(TOUCH, **{name: value})
    assert os.listdir() == []


@pytest.mark.parametrize("name", ["stdout", "on_line"])
def test_a_callback_that_returns_a_coroutine_fails_a_blocking_run(name):
    with pytest.raises(TypeError, match="returned a coroutine"):
        cuprum.run_sync(["echo", "data"], **{name: lambda data: AsyncCallable()(data)})


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (cmd("sort", Path("f")), {"stdout": Path("f")}),
        (cmd("sort", Path("link")), {"stderr": [CAPTURE, Path("f")]}),
        (cmd("sort", Path("../f"), cwd="sub"), {"stdout": File("f", append=True)}),
        (cmd("sort", Path("f")).replace(cwd=".") | cmd("uniq"), {"stdout": Path("link")}),
        (cmd("nice", *cmd("sort", Path("f")).argv), {"stdout": Path("f")}),
        (cmd("cat", as_file(shell('sort "$1"', Path("f")))), {"stdout": Path("f")}),
    ],
)
def test_a_file_that_is_an_argument_is_not_emptied_for_output(run, target, options):
    Path("f").write_text("b\na\n")
    os.symlink("f", "link")
    os.mkdir("sub")
    with pytest.raises(SpawnError, match=r"also an argument; use File\(path, atomic=True\)"):
        run(target, **options)
    assert Path("f").read_text() == "b\na\n"


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_nor_is_an_open_file_that_is_the_input(run, opener):
    with opener("f", "wt") as file:
        file.write("b\na\n")
    with opener("f", "rt") as file:
        with pytest.raises(SpawnError, match=r"also the input; use File\(path, atomic=True\)"):
            run(["sort"], input=file, stdout=Path("f"))
        run(["sort"], input=file, stdout=File("f", atomic=True))
    run(["cat"], input=io.StringIO(Path("f").read_text()), stdout=Path("f"))
    assert Path("f").read_text() == "a\nb\n"


def test_only_a_path_that_would_lose_something_counts(run):
    run(cmd("echo", Path("f")), stdout=Path("f"))
    run(cmd("echo", "f", "b\na"), stdout=Path("f"))
    run(cmd("sort", Path("f")), stdout=File("f", atomic=True))
    run(cmd("cat", Path(os.devnull)), stdout=Path(os.devnull))
    assert Path("f").read_text() == "a\nf b\n"


def test_input_that_the_encoding_lacks_is_not_sent_as_question_marks(run):
    with pytest.raises(UnicodeEncodeError):
        run(TOUCH, input="Zoë", encoding="ascii")
    assert os.listdir() == []
    assert run(["cat"], input=os.fsdecode(b"caf\xe9")).stdout_bytes == b"caf\xe9"
    assert run(["cat"], input="Zoë", encoding="ascii", errors="replace").stdout == "Zo?"


def test_runs_of_a_batch_cannot_share_what_only_one_can_have():
    Path("in").write_text("data")
    with open("in") as source:
        for targets, options, words in [
            ([TOUCH] * 2, {"stdin": source}, "part of stdin"),
            ([Job(TOUCH, stdout=Path(name)) for name in ("a", "./a")], {}, "would overwrite"),
        ]:
            with pytest.raises(ValueError, match=words):
                run_many_sync(targets, limit=2, **options)
    assert sorted(os.listdir()) == ["in"]
    with pytest.raises(ValueError, match="would overwrite"):
        run_many_sync((Job(["echo", n], stdout=Path("a")) for n in "12"), limit=1)
    assert Path("a").read_text() == "1\n"


@pytest.mark.parametrize("options", [{"stdout": Path("log")}, {"input": iter(["once"])}])
def test_nor_can_the_scripts_of_a_session(options):
    with pytest.raises((TypeError, ValueError), match="each script"):
        cuprum.shell_session(**options)
