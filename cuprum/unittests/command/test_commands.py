"""Commands as values, options, and the messages that mistakes get."""

import dataclasses
import enum
import io
import os
import pickle
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

import cuprum
from cuprum import DEVNULL, PIPE, STDOUT, CommandFailed, File, Keep, Secret, cmd, run_sync, shell


def test_commands_are_values():
    git = cmd("git", cwd="/r", env={"A": 1, "B": None})
    log = git("log", "-n", 5)
    assert log == cmd("git", "log", b"-n", "5", cwd=Path("/r"), env={"B": None, "A": "1"}) != git
    assert len({log, git("log")("-n", 5), git}) == 2
    assert pickle.loads(pickle.dumps(log | git)) == log | git
    assert (git | log) | git == git | (log | git)
    with pytest.raises(AttributeError):
        git._spec = ()


def test_a_command_can_be_taken_apart_and_wrapped():
    key, token = Secret("hunter2"), Secret("t0ken")
    inner = shell('echo "$1" $T', key, cwd=Path("/"), env={"T": token, "U": None}, ok_codes=(0, 3))
    assert (inner.argv[-1], inner.cwd, inner.env) == (key, "/", {"T": token, "U": None})
    rebuilt = cmd("nice", *inner.argv, cwd=inner.cwd, env=inner.env, ok_codes=(0, 3))
    assert rebuilt == inner.replace(argv=["nice", *inner.argv])
    assert run_sync(rebuilt).stdout == "hunter2 t0ken\n"
    assert "hunter2" not in f"{rebuilt} {rebuilt.argv}" and "t0ken" not in f"{rebuilt.env}"
    assert (inner | rebuilt | inner).commands == (inner, rebuilt, inner)
    with pytest.raises(TypeError):
        inner.env["T"] = "changed"


def test_replace_changes_what_it_is_given_and_no_more():
    options = {"cwd": "/a", "env": {"A": 1}, "ok_codes": [1], "user": "u", "group": 5}
    options |= {"extra_groups": ["g"], "umask": 0o77, "pass_fds": [7]}
    full = shell("true", **options)
    for name, value in options.items():
        others = {other: each for other, each in options.items() if other != name}
        assert shell("true", **others).replace(**{name: value}) == full != shell("true", **others)
    assert full.replace(env={"B": 2}).env == {"B": "2"} and full.replace(cwd=None).cwd is None


def test_results_are_values():
    result = run_sync(["seq", 100_000])
    assert pickle.loads(pickle.dumps(result)) == result and len(repr(result)) < 200
    assert result.exited_at - result.started_at == pytest.approx(result.duration)
    with pytest.raises(AttributeError):
        result.returncode = 1


def test_str_can_be_pasted_into_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b").mkdir()
    (tool := tmp_path / "a b" / "tool").write_text(
        '#!/bin/sh\necho "$1" "$V" "${HOME-unset}"; pwd -P'
    )
    tool.chmod(0o755)
    target = cmd("./tool", "it's $x", cwd="a b", env={"V": "1 2", "HOME": None}) | shell("cat")
    pasted = subprocess.run(str(target), shell=True, capture_output=True, text=True).stdout
    assert pasted == run_sync(target).stdout == f"it's $x 1 2 unset\n{tmp_path}/a b\n"
    assert (str(cmd("echo", "a b")), str(cmd("A=b", "if"))) == ("echo 'a b'", "'A=b' if")


def test_enums_give_their_values():
    class Mode(str, enum.Enum):  # noqa: UP042
        FAST = "fast"

    assert run_sync(["echo", Mode.FAST, enum.IntEnum("N", "ONE").ONE]).stdout == "fast 1\n"
    assert str(cmd("echo", Mode.FAST)) == "echo fast"


def test_programs_are_found_from_cwd_and_by_the_childs_path(tmp_path):
    (tool := tmp_path / "tool").write_text("#!/bin/sh\necho found")
    tool.chmod(0o755)
    for target in (
        cmd("./tool"),
        cmd(Path("tool")),
        cmd("tool", env={"PATH": f"/none:{tmp_path}"}),
    ):
        assert run_sync(target, cwd=tmp_path).stdout == "found\n"
    with pytest.raises(FileNotFoundError):
        run_sync(["tool"], cwd=tmp_path)


def test_a_commands_own_settings_win_over_the_runs_and_the_scopes(tmp_path, monkeypatch):
    monkeypatch.setenv("GONE", "x")
    monkeypatch.setenv("KEPT", "parent")
    script = "echo $A $B $C ${GONE-unset} ${KEPT-unset} $(pwd -P)"
    with cuprum.scope(cwd=tmp_path, env=dict.fromkeys("ABC", "scope")):
        own = shell(script, env={"A": "own"}, cwd="/")
        result = run_sync(own, env={"A": "run", "B": "run", "GONE": None}, cwd="/dev")
        assert result.stdout == "own run scope unset parent /\n"
        result = run_sync(shell(script), inherit_env=False)
        assert result.stdout == f"scope scope scope unset unset {tmp_path}\n"
    assert "A" not in os.environ


def test_a_change_to_the_environment_is_seen_by_the_next_run(monkeypatch):
    for value in ("one", "two"):
        monkeypatch.setenv("CHANGING", value)
        assert run_sync(shell("echo $CHANGING")).stdout == f"{value}\n"


@pytest.mark.parametrize("duration", [None, float("inf"), 10**400, 30, 1e11, timedelta(days=1)])
def test_durations(run, duration):
    assert run(["true"], timeout=duration, idle_timeout=duration, grace=duration, drain=duration).ok


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: cmd("a", "b", None), TypeError, "argument 2 .* not None"),
        (lambda: cmd("a", "b")(True), TypeError, "argument 2 .* not bool"),
        (lambda: shell("a", ["b"]), TypeError, "argument 1 is a list"),
        (lambda: cmd("a", "b\0"), ValueError, "argument 1 contains a NUL"),
        (lambda: cmd("a", Secret("b\0")), ValueError, "argument 1 contains a NUL"),
        (lambda: cmd("a", "\ud800"), ValueError, "argument 1 cannot be encoded"),
        (lambda: cmd(""), ValueError, "program is empty"),
        (lambda: cmd(["ls"]), TypeError, "program"),
        (lambda: cmd("a", ok_codes=1), TypeError, "ok_codes"),
        (lambda: cmd("a", ok_codes=()), ValueError, "ok_codes"),
        (lambda: cmd("a", env={"A=": "b"}), ValueError, "env"),
        (lambda: cmd("a").replace(timeout=1), TypeError, "no option 'timeout'"),
        (lambda: cmd("a").replace(argv="b c"), TypeError, "argv must be a list"),
        (lambda: cmd("a").replace(argv=[]), ValueError, "empty"),
        (lambda: cmd("a").replace(cwd=5), TypeError, "cwd"),
        (lambda: cmd("a") | "b", TypeError, "only commands"),
        (lambda: run_sync("ls -l"), TypeError, r"cmd\(.*shell\("),
        (lambda: run_sync([]), ValueError, "empty"),
        (lambda: run_sync(["", "a"]), ValueError, "program is empty"),
        (lambda: run_sync(["echo", "a\0b"]), ValueError, "argument 1 contains a NUL"),
        (lambda: run_sync(["echo", "\ud800"]), ValueError, "argument 1 cannot be encoded"),
        (lambda: run_sync(None), TypeError, "expected a command"),
        (lambda: File("a", append=True, atomic=True), ValueError, "append and atomic"),
        (lambda: Keep(-1), ValueError, "head"),
        (lambda: Secret(None), TypeError, "Secret"),
    ],
)
def test_a_bad_command_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


def closed():
    with io.BytesIO() as file:
        return file


@pytest.mark.parametrize(
    "options",
    [
        {"timout": 1}, {"shell": True}, {"timeout": float("nan")}, {"timeout": "1"},
        {"timeout": True}, {"grace": -1}, {"drain": timedelta(seconds=-1)}, {"stop_signal": 0},
        {"stop_signal": 999}, {"check": "no"}, {"input": 5}, {"input": ["a", 5]},
        {"input": "a", "stdin": DEVNULL}, {"stdin": "text"}, {"stdin": io.BytesIO()},
        {"stdin": 9999}, {"stdout": "file"}, {"stdout": None}, {"stdout": STDOUT},
        {"stdout": closed()}, {"max_output": -1}, {"keep": 5}, {"keep": Keep(9), "max_output": 5},
        {"keep": Keep(), "stdout": DEVNULL, "stderr": DEVNULL},
        {"echo": True, "stdout": DEVNULL, "stderr": STDOUT},
        {"on_line": print, "stdout": DEVNULL, "stderr": DEVNULL}, {"on_line": 5},
        {"encoding": "nope"}, {"encoding": "hex"},
        {"errors": "nope"}, {"cwd": 5}, {"env": ["A"]}, {"env": {"A": True}},
        {"leftovers": "none"}, {"idle_on": "output"}, {"idle_on": "cpu", "idle_timeout": 1},
        {"pty": True, "terminal": True}, {"idle_on": "output", "idle_timeout": 1, "terminal": True},
        {"pass_fds": 3}, {"pass_fds": ["3"]}, {"pass_fds": [-1]}, {"pass_fds": [9999]},
        {"user": "no such user"}, {"user": True}, {"user": -1}, {"user": 2**32 - 1, "group": 0},
        {"user": 1_234_567}, {"user": "a\0"}, {"group": "no such group"}, {"group": 1.5},
        {"extra_groups": "root"}, {"extra_groups": ["no such group"]}, {"extra_groups": [None]},
        {"umask": "022"}, {"umask": 777}, {"umask": -2},
    ],
    ids=lambda options: "+".join(options),
)  # fmt: skip
def test_a_bad_option_is_refused_by_name_on_every_entry_point(options, seen):
    entries = [run_sync, cuprum.start, cuprum.detach, lambda t, **o: cuprum.run_many_sync([t], **o)]
    for entry in [*entries, lambda t, **o: cuprum.run(t, **o).send(None)]:
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            entry(["true"], **options)
    assert seen == []


def test_options_that_only_some_entry_points_take():
    async def pieces():
        yield ""

    with pytest.raises(ValueError, match="stdin=PIPE"):
        run_sync(["true"], stdin=PIPE)
    for entry in (run_sync, cuprum.detach):
        with pytest.raises(TypeError, match="async iterable as input"):
            entry(["true"], input=pieces())
    with open(os.devnull) as read_only, pytest.raises(ValueError, match="stdout is not writable"):
        run_sync(["true"], stdout=read_only)


def test_a_failure_is_a_called_process_error_with_the_end_of_stderr():
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run_sync(shell("echo out; seq 200000 >&2; exit 3"))
    error = caught.value
    assert (error.returncode, error.stdout, error.cmd[:2]) == (3, "out\n", ["/bin/sh", "-c"])
    lines = str(error).splitlines()
    assert lines[:3] == [
        "`echo out; seq 200000 >&2; exit 3` exited with code 3",
        "  stderr | ... 1.3 MB omitted ...",
        "         | 199991",
    ]
    assert lines[-1] == "         | 200000"


def test_a_message_names_the_signal_and_quotes_merged_output():
    with pytest.raises(CommandFailed, match=r"was ended by SIGKILL\n  output \| last$"):
        run_sync(shell("echo last; kill -9 $$"), stderr=STDOUT)


def test_results_can_be_built_from_their_fields():
    result = run_sync(["echo", "a"])
    (stage,) = result.stages
    assert dataclasses.replace(result) == result and dataclasses.replace(stage) == stage
