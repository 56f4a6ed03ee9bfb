"""gevent or eventlet has replaced the host's threads, locks, selectors and subprocess."""

from importlib.util import find_spec

import pytest

from cuprum.unittests.hosts.second_interpreter import in_host

PATCHES = {
    "gevent": """
        from gevent import monkey, spawn
        monkey.patch_all()
        result_of = lambda greenlet: greenlet.get()
    """,
    "eventlet": """
        warnings.filterwarnings("ignore", r"\\s*Eventlet is deprecated")
        from eventlet import monkey_patch, spawn
        monkey_patch()
        result_of = lambda greenlet: greenlet.wait()
    """,
}

EVERYTHING = """
    def exit_code(n):
        return run_sync(shell(f"exit {n}"), check=False, timeout=GENEROUS).returncode

    def exit_codes():
        assert (codes := [exit_code(n) for n in range(5)]) == [*range(5)], codes
        greenlets = [spawn(exit_code, n) for n in range(10)]
        assert (codes := [*map(result_of, greenlets)]) == [*range(10)], codes

    def pty():
        result = run_sync(shell("test -t 1 && echo yes"), pty=True, timeout=GENEROUS)
        assert result.stdout.split() == ["yes"], result

    def pipeline():
        result = run_sync(cmd("cat") | cmd("wc", "-c"), input=b"x" * 300_000, timeout=GENEROUS)
        assert int(result.stdout) == 300_000, result

    def timeout():
        assert not alive(timed_out(run_sync, DAEMON + "; sleep 30").stdout)

    def others_run_meanwhile():
        # The child can end only if another greenlet runs while this one waits for it.
        theirs, ours = os.pipe()
        lines = []

        def answer():
            eventually(lambda: lines)
            os.write(ours, b"answer\\n")

        other = spawn(answer)
        run_sync(shell("echo up; head -n 1"), stdin=theirs, on_line=lines.append, timeout=GENEROUS)
        result_of(other)
        assert lines == ["up", "answer"], lines

    def live_lines():
        with start(["cat"], stdin=PIPE, timeout=GENEROUS) as process:
            reader = spawn(list, process.lines())
            for word in "abc":
                process.send_sync(word + "\\n")
            process.close_stdin()
            assert (lines := result_of(reader)) == [*"abc"], lines
            assert process.wait_sync().returncode == 0

    def live_callback():
        lines = []
        with start(shell("echo up; sleep 30"), on_line=lines.append):
            assert eventually(lambda: lines) == ["up"], lines

    for name in sys.argv[1:]:
        globals()[name]()
        print(name, flush=True)
"""
CHECKS = [
    "exit_codes",
    "pty",
    "pipeline",
    "timeout",
    "others_run_meanwhile",
    "live_lines",
    "live_callback",
]


@pytest.fixture(params=PATCHES)
def patch(request):
    # Importing it here would change this interpreter too.
    if find_spec(request.param) is None:
        pytest.skip(f"needs {request.param}")
    return PATCHES[request.param]


def test_patched_before_our_import(patch):
    assert in_host(EVERYTHING, before_import=patch, args=CHECKS) == CHECKS


def test_patched_after_our_import(patch):
    assert in_host(patch, EVERYTHING, args=CHECKS) == CHECKS


def test_patched_after_a_first_run(patch):
    assert in_host("run_sync(['true'])", patch, EVERYTHING, args=CHECKS) == CHECKS


def test_after_the_patched_subprocess_has_been_used(patch):
    """From then on, gevent's event loop reaps every child of the host that it can."""
    used = "subprocess.run(['true'], check=True)"
    assert in_host(used, EVERYTHING, before_import=patch, args=CHECKS) == CHECKS
