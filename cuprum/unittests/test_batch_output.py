"""What a person sees while a batch runs, and reads once it has failed."""

from contextlib import redirect_stdout

import pytest

from cuprum import Job, run_many_sync, shell
from cuprum.testing import Script
from cuprum.unittests.support import GENEROUS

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
