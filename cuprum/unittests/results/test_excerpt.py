"""``Result.excerpt``, on what real programs print to a terminal and on generated output."""

import os
import re
import sys
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum import Keep, Secret, cmd, run_sync, shell
from cuprum._results.excerpt import KeptOutput, excerpt, secrets_shown
from cuprum._results.text import as_displayed
from cuprum.testing import Script
from cuprum.unittests.support import program

NOTE = re.compile(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n")


def on_a_terminal(command, **options):
    """What was printed, and the lines of its excerpt."""
    env = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "PATH": os.environ["PATH"]}
    result = run_sync(command, pty=True, env=env, inherit_env=False, timeout=120, **options)
    text = result.excerpt(100_000)
    assert text.replace("\n", "").replace("\t", "").isprintable()
    return result.stdout, text.splitlines()


def test_git(tmp_path):
    script = """
        git init -q origin && cd origin && for n in $(seq 30); do echo $n >$n; done && git add .
        git -c user.name=A -c user.email=a@example.com commit -qm first && cd ..
        git clone --no-local origin copy && cd copy && echo changed >1 && git --no-pager diff
    """
    raw, lines = on_a_terminal(shell(script), cwd=tmp_path)
    assert raw.count("Receiving objects") > 10 and "\x1b[31m" in raw
    (receiving,) = [line for line in lines if "Receiving objects" in line]
    assert re.fullmatch(r"Receiving objects: 100% \(32/32\), .*done\.", receiving)
    assert lines[-3:] == ["@@ -1 +1 @@", "-1", "+changed"]


def test_pip(tmp_path):
    (project := tmp_path / "project").mkdir()
    with zipfile.ZipFile(tmp_path / "demo-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("demo-1.dist-info/RECORD", "")
    # pip shows a spinner while a build backend works.
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (project / "backend.py").write_text(
        "import os, shutil\n"
        "def build_wheel(directory, *args, **options):\n"
        "    print('building')\n"
        "    return os.path.basename(shutil.copy('../demo-1-py3-none-any.whl', directory))"
    )
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
    pip += ["--no-index", "--no-cache-dir", "--no-build-isolation", "--target", tmp_path / "site"]
    raw, lines = on_a_terminal(cmd(*pip, project, "absent", ok_codes=(1,)))
    assert "\b" in raw and "\x1b[31m" in raw
    assert "  Preparing metadata (pyproject.toml) ... done" in lines
    assert "ERROR: No matching distribution found for absent" in lines


def test_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_a(): pass\ndef test_b(): assert 'é' == 'e'\n")
    command = cmd("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest")
    raw, lines = on_a_terminal(command, cwd=tmp_path, check=False)
    assert "collecting ..." in raw and "\x1b[31m" in raw
    assert "collected 2 items" in lines and not any("collecting" in line for line in lines)
    assert ">   def test_b(): assert 'é' == 'e'" in lines
    assert re.fullmatch(r"=+ 1 failed, 1 passed in \S+ =+", lines[-1])


def test_nested_progress_bars():
    raw, lines = on_a_terminal(program("results/nested_bars"))
    assert raw.count("inner") > 600 and "\x1b[A" in raw
    *messages, bar = filter(None, lines)
    assert messages == ["finished 0", "finished 1", "finished 2"]
    assert re.fullmatch(r"outer: 100%\|█+\| 3/3 \[.*\]", bar)


@pytest.mark.parametrize(
    ("written", "displayed"),
    [
        ("a \r\nb \r\r\n\tc", "a \nb \n\tc"),
        ("10%\r100%\r", "100%"),
        ("[    ]\r[##", "[##  ]"),
        ("working\rok     \n", "ok\n"),
        ("working\r\x1b[Kok", "ok"),
        ("working\x1b[2K\x1b[1Gok", "ok"),
        ("abcd\b\b\x1b[1K", "   d"),
        ("N\bNA\bA", "NA"),
        ("a 1\nb 1\n\x1b[2Aa 2\x1b[Eb 2\n", "a 2\nb 2\n"),
        ("a\nb\nc\x1b[F\x1b[Jd", "a\nd"),
        ("a\n\x1b[H\x1b[2Jb", "a\nb"),
        ("\x1b]8;;file:///x\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07\x1b(B\x1b[?25l!", "link !"),
        ("\x1b]0;no end\nnext\x1b[3", "\nnext"),
        ("\x00\x07\x9ba\x1b", "a"),
        ("\x1b[999999999Ca", " " * 500 + "a"),
    ],
)
def test_what_a_terminal_would_show(written, displayed):
    assert as_displayed(written) == displayed


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.text("ab\né😀", min_size=20, max_size=150),
    st.sampled_from(["utf-8", "utf-16-be", "utf-16", "utf-32"]),
    st.integers(0, 200),
    st.integers(4, 200),
    st.integers(0, 100),
)
def test_it_is_both_ends_and_a_true_count_within_the_limit(text, encoding, limit, gap, dropped):
    data, mark = text.encode(encoding), len("".encode(encoding))
    gap = min(gap, len(data))
    dropped = min(dropped, len(data) - gap)
    shown = excerpt(
        [KeptOutput(data[:gap] + data[gap + dropped :], gap, dropped)], limit, encoding, ()
    )
    assert len(shown) <= limit
    if not dropped and len(text) <= limit:
        assert shown == text
    elif limit > 30:
        head, omitted, tail = NOTE.split(shown)
        assert text.startswith(head) and text.endswith(tail)
        assert len((head + tail).encode(encoding)) - mark + int(omitted) == len(data) - mark


def test_the_note_counts_what_keep_dropped():
    whole = run_sync(["seq", 100_000]).stdout
    head, omitted, tail = NOTE.split(run_sync(["seq", 100_000], keep=Keep(50, 9000)).excerpt())
    assert head == whole[:50].rpartition("\n")[0] and whole.endswith(tail) and len(tail) > 3900
    assert len(head) + int(omitted) + len(tail) == len(whole)


@pytest.mark.parametrize("keep", [Keep(10**6, 0), Keep(40, 9001), Keep(9001, 40), Keep(41, 42)])
def test_it_is_cut_at_line_ends(keep):
    result = run_sync(["seq", 1000, 9999], keep=keep)
    lines = [str(number) for number in range(1000, 10_000)]
    for limit in range(70, 130):
        head, _, tail = NOTE.split(result.excerpt(limit))
        first, last = head.split("\n"), tail.splitlines()
        assert first == lines[: len(first)] and last == lines[-len(last) :]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("dropped", [0, 1000])
def test_only_the_ends_of_a_long_output_are_read(monkeypatch, encoding, dropped):
    def note_size(text):
        sizes.append(len(text))
        return as_displayed(text)

    sizes, text = [], "".join(f"é {number} hunter2\n" for number in range(100_000))
    monkeypatch.setattr("cuprum._results.excerpt.as_displayed", note_size)
    data = text.encode(encoding)
    pipe = KeptOutput(data[:500_000] + data[500_000 + dropped :], 500_000, dropped)
    head, omitted, tail = NOTE.split(excerpt([pipe], 4000, encoding, ()))
    assert text.startswith(head) and text.endswith(tail) and len(head + tail) > 3900
    assert len((head + tail).encode(encoding)) + int(omitted) == len(data)
    assert "h" not in excerpt([pipe], 4000, encoding, ["hunter2"]) and sum(sizes) < 200_000


def test_long_progress_bars_at_the_ends_hide_nothing():
    bar = "".join(f"\r{number:40}" for number in range(5000)) + "\n"
    lines = "".join(f"line {number}\n" for number in range(100_000))
    head, _, tail = NOTE.split(
        excerpt([KeptOutput((bar + lines + bar).encode(), 0, 0)], 200, "utf-8", ())
    )
    assert head.split()[:3] == ["4999", "line", "0"] and tail.split()[-2:] == ["99999", "4999"]


def test_a_line_that_just_fits_is_kept():
    result = run_sync(["seq", 1000])
    assert result.excerpt(48) == "1\n2\n3\n4\n5\n[... 3875 bytes omitted ...]\n999\n1000\n"


@pytest.mark.parametrize("keep", [Keep(10**6, 0), Keep(100, 100)])
def test_a_line_that_is_too_long_is_shown_in_part(keep):
    result = run_sync(["printf", r"a\n%09000d\nz\n", 0], keep=keep)
    head, _, tail = NOTE.split(result.excerpt(100))
    assert head.startswith("a\n" + "0" * 30) and tail.endswith("0" * 30 + "\nz\n")


def test_streams_and_mistakes():
    result = run_sync(shell("printf one >&2") | shell("cat; printf out; echo two >&2"))
    assert [result.excerpt(stream=each) for each in ("stdout", "stderr", "both")] == [
        "out",
        "one\ntwo\n",
        "out\none\ntwo\n",
    ]
    for name, mistake in (("limit", -1), ("limit", 1.5), ("stream", "stdin")):
        with pytest.raises((TypeError, ValueError), match=name):
            result.excerpt(**{name: mistake})


def test_no_part_of_a_secret_shows(cuprum_world):
    output = "." * 20 + "XYZZY" + "." * 20 + "XY\x1b[1mZZY\nXYZZY\r..\n" + "." * 20
    cuprum_world.on("leak", script=Script().out(output))
    command = cmd("leak", Secret("XYZZY"))
    assert run_sync(command).excerpt().count("***") == 2
    for cut in range(len(output)):
        texts = [run_sync(command, keep=keep).excerpt() for keep in (Keep(cut, 0), Keep(0, cut))]
        assert not set("XYZ") & set("".join([*texts, run_sync(command).excerpt(cut)]))


def test_no_part_of_a_long_escaped_secret_shows_at_a_gap():
    secret = "".join(map(chr, range(0x4E00, 0x4E30)))
    output = "." * 700 + secret.encode("unicode_escape").decode() + "." * 700
    for cut in range(700, len(output) - 700, 17):
        for keep in (Keep(cut, 0), Keep(0, cut)):
            result = run_sync(cmd("printf", "%s%.0s", output, Secret(secret)), keep=keep)
            assert set(NOTE.sub("", result.excerpt())) <= set(".*")


def test_which_secrets_the_output_shows():
    pipes = [KeptOutput(b"a%40b!c, hun\x1b[1mter2", 0, 0), KeptOutput(b"one twothree", 7, 5)]
    shown = {"a@b!c", "hunter2", "unter", "one", "three"}
    assert secrets_shown(pipes, "utf-8", shown | {"absent", "twothree"}) == shown
