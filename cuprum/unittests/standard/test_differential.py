"""Generated calls give what the standard module gives, on real processes."""

import os
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum import subprocess as ours

EXAMPLES = int(os.environ.get("CUPRUM_TEST_EXAMPLES", 250))
FILE, NUMBER = "a file object", "a descriptor"
PASSED = 222

pieces = st.sampled_from([b"a", b"\n", b"\r", b"\r\n", b"\0", b"\xff", "é€".encode(), b" "])
octal = st.lists(pieces, max_size=4).map(lambda p: "".join(f"\\{b:03o}" for b in b"".join(p)))
steps = st.one_of(
    octal.map("printf '{}'".format),
    octal.map("printf '{}' >&2".format),
    st.sampled_from(
        [
            "cat",
            "pwd -P",
            "umask",
            'echo "$0" "$@"',
            # readline sets the last two behind the back of os.environ.
            "env | grep -Ev '^(CUPRUM_RUNS|LINES|COLUMNS)=' | sort | cksum",
            "head -c 70000 /dev/zero",
            "test -p /dev/stdin && echo piped",
            f"test -e /dev/fd/{PASSED} && echo passed",
            "kill -0 -$$ 2>/dev/null && echo leads",
            "exec >&- 2>&-",
            "exit 3",
            "kill -TERM $$",
            "kill -PIPE $$",
        ]
    ),
)
scripts = st.lists(steps, min_size=1, max_size=4).map("\n".join)
words = st.lists(st.sampled_from(["", "a b", "$x", "é", b"\xff", Path("p")]), max_size=2)
programs = st.sampled_from(
    ["./tool", "tool", "sub/tool", "./inner", "./plain", "./no-shebang", "./sub", "missing", ""]
)
shapes = st.sampled_from([str, os.fsencode, Path, lambda each: [each], lambda each: (Path(each),)])
commands = st.one_of(
    st.builds(lambda script, rest: {"args": ["sh", "-c", script, *rest]}, scripts, words),
    st.builds(lambda script: {"args": script, "shell": True}, scripts),
    st.builds(lambda script, rest: {"args": [script, *rest], "shell": True}, scripts, words),
    st.builds(lambda script: {"args": ["alias", "-c", script], "executable": "sh"}, scripts),
    st.builds(lambda script: {"args": script, "shell": True, "executable": b"/bin/sh"}, scripts),
    st.builds(lambda program, shape: {"args": shape(program)}, programs, shapes),
)
places = [None, subprocess.PIPE, subprocess.DEVNULL, FILE, NUMBER]
SPAWNING = {
    "stdin": places,
    "stderr": [*places, subprocess.STDOUT],
    "cwd": [None, "sub", b"sub", Path("sub"), "sub/..", "missing", "plain"],
    "env": [None, {}, {"PATH": ".:/usr/bin:/bin"}, {b"A": b"\xff", "PWD": Path("/")}],
    "umask": [-1, 0, 0o27],
    "pass_fds": [(), [PASSED]],
    "start_new_session": [False, True],
    "process_group": [None, 0],
    "restore_signals": [False, True],
    "preexec_fn": [None, partial(os.umask, 0o11)],
    "bufsize": [-1, 0, None],
    "pipesize": [-1, 4096],
    "timeout": [None, 60, 60.5],
}
TEXT = [
    {}, {"text": False}, {"text": True}, {"universal_newlines": True}, {"errors": "replace"},
    {"encoding": "latin-1"}, {"encoding": "utf-8", "errors": "surrogateescape"},
]  # fmt: skip


@st.composite
def calls(draw):
    name = draw(st.sampled_from(["run", "run", "check_output", "call", "check_call", "get"]))
    if name == "get":
        options = {"cmd": draw(scripts), "encoding": draw(st.sampled_from([None, "latin-1"]))}
        return draw(st.sampled_from(["getoutput", "getstatusoutput"])), options
    choices = dict(SPAWNING)
    if name != "check_output":
        choices["stdout"] = places
    if name.endswith("call"):  # Nobody serves its pipes, so the standard one may hang on them.
        choices = {key: [v for v in each if v != subprocess.PIPE] for key, each in choices.items()}
    text = draw(st.sampled_from(TEXT))
    if name in ("run", "check_output"):
        inputs = ["é\r\n", "x" * 70000] if any(text.values()) else [b"\xff\n", bytearray(70000)]
        choices["input"] = [None, inputs[0][:0], *inputs]
    keys = draw(st.lists(st.sampled_from(sorted(choices)), max_size=5, unique=True))
    options = {key: draw(st.sampled_from(choices[key])) for key in keys}
    if name == "run":
        options |= {"check": draw(st.booleans()), "capture_output": draw(st.booleans())}
    return name, draw(commands) | options | text


@pytest.fixture
def playground(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    for name in ("tool", "sub/tool", "sub/inner", "plain", "no-shebang"):
        Path(name).write_text("#!/bin/sh\n" * (name != "no-shebang") + f'echo {name} "$0"\n')
        Path(name).chmod(0o644 if name == "plain" else 0o755)


def outcome(function, *args, **options):
    try:
        value = function(*args, **options)
    except (subprocess.CalledProcessError, OSError) as error:
        return type(error), str(error), vars(error), getattr(error, "filename", None)
    except Exception as error:
        return (type(error),)
    return (type(value), vars(value)) if isinstance(value, subprocess.CompletedProcess) else value


def everything_seen(function, options, capfdbinary):
    """What the call gave, and what reached its files and our own streams."""
    options, streams = dict(options), ("stdin", "stdout", "stderr")
    with ExitStack() as stack:
        for stream in streams:
            Path(stream).write_bytes(b"from a file\r\n")
            if (kind := options.get(stream)) in (FILE, NUMBER):
                file = stack.enter_context(open(stream, "rb" if stream == "stdin" else "ab"))
                options[stream] = file if kind == FILE else file.fileno()
        given = outcome(function, **options)
    return given, [Path(stream).read_bytes() for stream in streams], capfdbinary.readouterr()


def test_a_generated_call_does_what_the_standard_one_does(playground, capfdbinary):
    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
    @given(calls())
    def compare(call):
        name, options = call
        standard = everything_seen(getattr(subprocess, name), options, capfdbinary)
        assert everything_seen(getattr(ours, name), options, capfdbinary) == standard

    with open(os.dup2(0, PASSED, inheritable=False), "rb"):
        compare()


def fails():
    raise RuntimeError


@pytest.mark.parametrize(
    "options",
    [
        {"args": []}, {"args": None}, {"args": ["true", 5]}, {"args": ["true", "a\0"]},
        {"args": Path("true"), "shell": True}, {"args": ["true", "x" * 3_000_000]},
        {"executable": "missing"}, {"executable": ""}, {"cwd": ""}, {"cwd": 5}, {"cwd": "a\0"},
        {"env": {"A=": "b"}}, {"env": {"A": 1}}, {"env": {"A": None}}, {"env": {"A": "\0"}},
        {"env": ["A"]}, {"stdin": 999}, {"stdout": "file"}, {"stdin": subprocess.STDOUT},
        {"pass_fds": [999]}, {"pass_fds": [-1]}, {"pass_fds": [2], "close_fds": False},
        {"input": "text"}, {"input": b"", "stdin": subprocess.PIPE}, {"input": 5},
        {"input": b"bytes", "text": True}, {"input": "é", "encoding": "ascii"},
        {"capture_output": True, "stderr": subprocess.STDOUT},
        {"stdout": subprocess.PIPE, "encoding": "nope"},
        {"text": True, "universal_newlines": False},
        {"bufsize": "1"}, {"pipesize": "1"}, {"timeout": "1"}, {"umask": "0"}, {"timout": 1},
        {"user": "no such user"}, {"group": -1}, {"extra_groups": "root"}, {"creationflags": 1},
        {"startupinfo": 1}, {"preexec_fn": fails}, {"process_group": 0, "start_new_session": True},
    ],
    ids=lambda options: "+".join(options),
)  # fmt: skip
def test_a_mistake_raises_what_the_standard_module_raises(options):
    options = {"args": ["true"]} | options
    standard = outcome(subprocess.run, **options)
    assert issubclass(standard[0], Exception) and outcome(ours.run, **options) == standard
