"""How ``settle`` tells a prompt from work, and the rules for typing at a pseudo-terminal."""

import pytest

from cuprum._core import prompts
from cuprum._core.prompts import Activity, InputOutputCounts, InputState, Wait
from cuprum.unittests.core.test_core_examples import MS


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


def test_without_a_prompt_a_child_that_waits_on_a_socket_may_be_at_work():
    assert not prompts.wants_input(tree({Wait.INPUT, Wait.EVENTS}, {Wait.SOCKET}), LINES)


def test_a_reader_is_not_at_a_prompt_while_a_later_stage_deals_with_its_answer():
    later_stage = Activity(2, 0, frozenset({Wait.TIME}), reads_from_a_pipe=True)
    assert not prompts.wants_input([*tree({Wait.INPUT}), later_stage], LINES)


@pytest.mark.parametrize("wait", Wait)
@pytest.mark.parametrize("line", ["", "$ "])
def test_a_tree_may_want_input_if_some_state_of_the_input_would_say_so(wait, line):
    processes = tree({wait, Wait.SOCKET} if line else {wait})
    states = [LINES, KEYS, LINES._replace(is_being_read=True), InputState()]
    could = any(prompts.wants_input(processes, state, [line]) for state in states)
    assert prompts.may_want_input(processes, [line]) is could


def test_a_brief_wait_gets_the_time_to_run_out_before_the_second_look():
    assert prompts.confirmation(tree({Wait.INPUT})) == 10 * MS
    assert prompts.confirmation(tree({Wait.OTHER}, {Wait.INPUT, Wait.BRIEFLY})) == 250 * MS


@pytest.mark.parametrize(("cost", "settled"), [(MS // 10, 70), (10 * MS, 800)])
def test_the_first_looks_are_close_together_and_later_ones_are_spaced_by_their_cost(cost, settled):
    pauses = [0]
    for _ in range(7):
        pauses.append(prompts.next_pause(pauses[-1], cost))
    assert [each / MS for each in pauses[1:]] == [5, 10, 20, 40, 70, settled, settled]


@pytest.mark.parametrize("ends_a_line", [False, True])
def test_input_is_held_back_until_the_program_is_seen_to_read(ends_a_line):
    assert prompts.should_delay_input(LINES, ends_a_line)
    assert not prompts.should_delay_input(LINES._replace(is_being_read=True), ends_a_line)


def test_where_reading_cannot_be_seen_input_is_held_back_after_an_unfinished_line():
    unknown = LINES._replace(is_being_read=None)
    assert prompts.should_delay_input(unknown, ends_a_line=False)
    assert not prompts.should_delay_input(unknown, ends_a_line=True)


@pytest.mark.parametrize("state", [KEYS, LINES._replace(has_unread=True)])
def test_input_is_not_held_back_from_a_line_editor_or_behind_unread_input(state):
    assert not prompts.should_delay_input(state, ends_a_line=False)


@pytest.mark.parametrize(
    ("query", "answer"),
    [
        (b"\x1b[6n", b"\x1b[1;1R"),
        (b"\x1b[999;999H\x1b[6n", b"\x1b[24;80R"),
        (b"\x1b[5n", b"\x1b[0n"),
        (b"\x1b[c", b"\x1b[?1;2c"),
        (b"\x1b[0c", b"\x1b[?1;2c"),
        (b"\x1b[>c", b"\x1b[>0;0;0c"),
    ],
)
def test_a_query_to_the_terminal_gets_the_answer_of_a_vt100(query, answer):
    assert prompts.answer_to(prompts.QUERY.fullmatch(query), 24, 80) == answer
