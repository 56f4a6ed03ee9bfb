"""What a person sees while a batch runs, and reads once it has failed."""

import pickle
import re
from contextlib import redirect_stdout

import pytest

from cuprum import STDOUT, BatchFailed, Job, Retry, TimeoutExpired, run_many_sync, run_sync, shell
from cuprum._results.text import as_displayed
from cuprum.testing import Script
from cuprum.unittests.support import GENEROUS, host_argv

RED, BOLD, RESET = "\x1b[31m", "\x1b[1m", "\x1b[0m"


def printing(*steps):
    """A command that prints each text, and sleeps for each number."""
    script = Script()
    for step in steps:
        script = script.out(step) if isinstance(step, str) else script.sleep(step)
    return script.command()


@pytest.mark.parametrize(("a", "b"), [("a", "b"), (None, None)])
def test_a_colour_stays_with_its_job(cuprum_world, capsys, a, b):
    coloured = printing(f"{RED}one\n{BOLD}two\n", 2, f"three{RESET}\nfour\n")
    run_many_sync(
        [Job(coloured, label=a), Job(printing(1, "plain\n"), label=b)], limit=2, echo=True
    )
    a, b = (f"[{label}] " if label else "" for label in (a, b))
    assert capsys.readouterr().out.splitlines() == [
        f"{a}{RED}one{RESET}",
        f"{a}{RED}{BOLD}two{RESET}",
        f"{b}plain",
        f"{a}{RED}{BOLD}three{RESET}",
        f"{a}four",
    ]


def test_a_labelled_row_of_dots_shows_as_it_grows(run, tmp_path):
    class Screen(list):
        def write(self, text):
            self.append(text)
            (tmp_path / "seen").touch()

    script = shell("printf ..; until [ -e seen ]; do sleep .05; done; echo . done")
    with redirect_stdout(screen := Screen()):
        run(script, cwd=tmp_path, label="a", echo=True, timeout=GENEROUS)
    assert screen == ["[a] ..", ". done\n"]


def test_a_line_that_another_job_interrupts_starts_again(cuprum_world, capsys):
    dots, other = printing("..", 2, ".", 4, " done\n", "last", 2), printing(4, "news\n")
    run_many_sync([Job(dots, label="a"), Job(other, label="b")], limit=2, echo=True)
    assert capsys.readouterr().out == "[a] ...\n[b] news\n[a] ... done\n[a] last\n"


def test_so_it_does_after_what_on_result_prints(cuprum_world, capsys):
    jobs = [Job(printing("..", 4, " done\n"), label="a"), printing(2)]
    run_many_sync(jobs, limit=2, echo=True, on_result=lambda index, result: print(index))
    assert capsys.readouterr().out == "[a] ..\n1\n[a] .. done\n0\n"


WITH_A_BAR = """
    jobs = [Job(shell('for n in 1 2 3; do echo "$1$n"; sleep .05; done; printf end', x), label=x)
            for x in "ab"]
    run_many_sync([*jobs, ["printf", "open"]], limit=int(sys.argv[1]), echo=True, progress=True,
                  on_result=lambda index, result: index < 2 and print("ended", flush=True))
"""


@pytest.mark.parametrize(("limit", "where"), [(2, {"pty": True}), (1, {"stderr": STDOUT})])
def test_the_bar_shares_no_line_with_the_output(limit, where):
    written = run_sync(host_argv(WITH_A_BAR, limit), timeout=60, **where).stdout
    *lines, last = as_displayed(written).splitlines()
    assert re.fullmatch(r"100%\|█+\| 3/3 \[.*\]", last)
    assert ("0/3" in written, "\r" in written) == ("pty" in where,) * 2
    if "pty" not in where:
        lines = [line for line in lines if not re.fullmatch(r" \d\d%.*\]", line)]
    labelled = [f"[{x}] {line}" for x in "ab" for line in (f"{x}1", f"{x}2", f"{x}3", "end")]
    assert sorted(lines) == [*labelled, "ended", "ended", "open"]


def test_the_error_names_every_failure_and_what_was_skipped_for_it(cuprum_world):
    cuprum_world.on("make", script=Script().err("no compiler").exit(2))
    build = Job(["make"], label="build")
    test = Job(["check"], label="test", after=[build])
    jobs = [build, test, Job(["ship"], after=[test]), ["make", "docs"], ["make", "lint"]]
    with pytest.raises(BatchFailed) as caught:
        run_many_sync(jobs, stop_on_failure=False)
    assert str(caught.value).splitlines() == [
        "3 of 5 runs failed, and 2 never started",
        "target 0: [build] `make` exited with code 2",
        "  stderr | no compiler",
        "target 3: `make docs` exited with code 2",
        "  stderr | no compiler",
        "target 4: `make lint` exited with code 2",
        "  stderr | no compiler",
        "target 1: [test] `check` was skipped: it follows target 0, [build] `make`, which did not "
        "succeed",
        "target 2: `ship` was skipped: it follows target 1, [test] `check`, which did not succeed",
    ]
    with pytest.raises(BatchFailed, match=r"target 9: .*\n.*\n\.\.\. and 90 more[^\n]*$"):
        run_many_sync([["make"]] * 100, stop_on_failure=False)


@pytest.mark.parametrize("given_as", [list, iter])
@pytest.mark.parametrize(
    ("code", "cause"), [(1, "another run had failed"), (0, "its batch ran out of time")]
)
def test_a_target_that_never_started_says_why(cuprum_world, given_as, code, cause):
    targets = given_as([Script().sleep(2).exit(code).command(), ["second"], ["third"]])
    batch = pickle.loads(pickle.dumps(run_many_sync(targets, limit=1, stop_after=1, check=False)))
    assert [each.to_dict()["error"]["message"] for each in batch.results[1:]] == [
        f"`{name}` was skipped: {cause}" for name in ("second", "third")
    ]
    assert run_many_sync([["traced"]], dry_run=True).results[0].error is None


def test_retries_and_timeouts_are_logged(run, cuprum_world, caplog):
    cuprum_world.on("fetch", script=Script().hang())
    with pytest.raises(TimeoutExpired):
        run(["fetch"], label="a", timeout=5, retry=Retry(2, backoff=3, jitter=0))
    assert [(each.levelname, each.message.partition(" ")[2]) for each in caplog.records] == [
        ("WARNING", "[a] `fetch` timed out after 5s"),
        ("WARNING", "[a] `fetch` will be tried again in 3s: attempt 1 of 2 timed out"),
        ("WARNING", "[a] `fetch` timed out after 5s"),
    ]
    cuprum_world.on("push", script=Script().exit(3))
    run(["push"], check=False, retry=Retry(2, backoff=0))
    assert caplog.messages[3].endswith("tried again in 0s: attempt 1 of 2 exited with code 3")
