"""The rule by which ``settle`` tells a prompt from work."""

import pytest

from cuprum._core import prompts
from cuprum._core.prompts import Activity, InputOutputCounts, InputState, Wait


def tree(*processes):
    """Each is a child of the one before."""
    return [Activity(n + 1, n, frozenset(waits)) for n, waits in enumerate(processes)]


LINES, KEYS = InputState(False, True, True, False), InputState(False, True, False, False)


@pytest.mark.parametrize(
    ("processes", "state", "verdict"),
    [
        (tree(), LINES, False),
        (tree({Wait.OTHER}, {Wait.INPUT}), LINES, True),
        (tree({Wait.INPUT}), LINES._replace(has_unread=True), False),
        (tree({Wait.INPUT}, {Wait.WORK}), LINES, False),
        (tree({Wait.INPUT}, {Wait.TIME}), LINES, True),
        (tree({Wait.INPUT, Wait.EVENTS}, {Wait.OTHER}, {Wait.TIME}), LINES, False),
        (tree({Wait.INPUT, Wait.EVENTS}, {Wait.INPUT}), LINES, True),
        (tree({Wait.INPUT, Wait.SOCKET}), LINES, False),
        (tree({Wait.INPUT_OR_TIMER}), LINES, False),
        (tree({Wait.INPUT_OR_TIMER}), KEYS, True),
        (tree({Wait.HIDDEN}), LINES, False),
        (tree({Wait.HIDDEN}), LINES._replace(is_being_read=True), True),
    ],
)
def test_the_rule(processes, state, verdict):
    assert prompts.wants_input(processes, state) is verdict


PLAIN_PROMPTS = [
    "$ ", "root@remote:/# ", "remote% ", ">>> ", "db=> ", "Remove 'f'? ", "Go on? [Y/n] ",
    "Name [Ada]: ", "[sudo] password for ada: ",
]  # fmt: skip
NO_PROMPTS = ["", "Installing...", "Building 3 of 4 "]
EITHER = ["Name: ", "Building: ", "45% ", "45 % ", "#### ", "====> ", "[===>   ]", "<html>"]


@pytest.mark.parametrize(
    ("waits", "asking"),
    [
        ({Wait.INPUT}, PLAIN_PROMPTS + NO_PROMPTS + EITHER),
        ({Wait.INPUT_OR_TIMER}, PLAIN_PROMPTS + EITHER),
        ({Wait.INPUT, Wait.SOCKET, Wait.EVENTS}, PLAIN_PROMPTS),
        ({Wait.SOCKET}, []),
        ({Wait.TIME}, []),
    ],
)
def test_the_last_line_decides_for_a_program_that_always_listens(waits, asking):
    lines = PLAIN_PROMPTS + NO_PROMPTS + EITHER
    assert [each for each in lines if prompts.wants_input(tree(waits), LINES, [each])] == asking


def test_a_prompt_excuses_a_child_that_waits_for_events_and_not_one_that_sleeps():
    client = {Wait.INPUT, Wait.SOCKET, Wait.EVENTS}
    assert prompts.wants_input(tree(client, {Wait.SOCKET, Wait.EVENTS}), KEYS, ["$ "])
    assert not prompts.wants_input(tree(client, {Wait.TIME}), KEYS, ["$ "])


def test_it_takes_two_looks_with_nothing_between():
    look = InputOutputCounts(LINES, 1, 2)
    assert prompts.is_at_prompt(look, look)
    for earlier in (None, look._replace(sent=0), look._replace(received=0)):
        assert not prompts.is_at_prompt(earlier, look)
