"""Which processes of a listing are a run's. The stage has pid 10, and was spawned at time 100."""

import pytest

from cuprum._core import membership
from cuprum._core.membership import UNKNOWN, Entry, Leader, Listing, RunIdentity
from cuprum._core.state import CleanupScope

STAGE = Leader(10, leads_session=True)


def process(pid, parent=1, session=None, started=100.0, name="x", marks=(), zombie=False):
    session = pid if session is None else session
    return Entry(pid, parent, session, session, started, zombie, name), marks


def found(*processes, stage=STAGE, scope=CleanupScope.EVERYTHING, **facts):
    run, listing = RunIdentity("run", [stage], **{"known": {}, **facts}), Listing(processes, 1)
    members = membership.members_of(run, listing)
    entries = membership.without_nested_runs(run, listing, members)
    entries = membership.within_scope(run, members, entries, scope)
    return [entry.pid for entry in membership.without_spared(run, listing, entries)]


TREE = [
    process(10),
    process(11, session=10),  # An orphan that is still in the session.
    process(12, marks=["outer", "run"]),  # A daemon.
    process(13, parent=12),  # Its child, which has cleared its environment.
    process(14, started=101),  # An earlier search has found it.
    process(15, started=101),  # So had it found an earlier holder of this pid.
    process(16, marks=["another run"]),
    process(17, parent=10, session=10, zombie=True),
]


def test_each_sign_is_enough_and_a_stranger_has_none():
    assert found(*TREE, known={14: 101, 15: 99}) == [10, 11, 12, 13, 14]


def test_the_scope_of_groups_leaves_daemons_out():
    assert found(*TREE, scope=CleanupScope.GROUPS) == [10, 11]


@pytest.mark.parametrize(
    ("members", "lingers", "expected"),
    [
        ([process(11, session=10, started=199)], False, [11]),
        ([process(11, session=10, started=199.5)], False, []),
        ([process(11, session=10, started=200)], True, [11]),
        ([process(11, session=10, started=201)], True, []),
        ([process(10, started=150), process(11, session=10, started=150)], True, []),
        (
            [process(11, session=10, started=201), process(12, 1, 10, 201, marks=["run"])],
            False,
            [11, 12],
        ),
    ],
)
def test_a_reaped_stages_session_may_have_passed_to_a_stranger(members, lingers, expected):
    assert found(*members, stage=Leader(10, True, reaped_at=200, lingers=lingers)) == expected


def test_on_our_terminal_the_session_proves_nothing_but_still_tells_a_job_from_a_daemon():
    processes = [
        process(10, session=5),
        process(11, 10, 5),
        process(12, 10),
        process(13, session=5),
    ]
    facts = {"stage": Leader(10, leads_session=False), "shared_group": 5}
    assert found(*processes, **facts) == [10, 11, 12]
    for session in (5, None):
        jobs = found(*processes, scope=CleanupScope.GROUPS, shared_session=session, **facts)
        assert jobs == [10, 11]


def test_where_sessions_are_hidden_all_count_as_jobs_if_the_stage_has_left_any():
    hidden = process(11, session=UNKNOWN, marks=["run"])
    for lingers in (True, False):
        stage = Leader(10, True, 200, lingers)
        assert found(hidden, stage=stage, scope=CleanupScope.GROUPS) == [11] * lingers


def test_a_nested_run_keeps_its_own_and_an_adopted_session_is_ours():
    nested = [process(20, marks=["run", "inner"]), process(21, parent=20)]
    adopted = Leader(30, True, reaped_at=200)
    job = process(31, session=30)
    assert found(*nested, job, nested_marks=["inner", "ended"], adopted=[adopted]) == [31]


def test_a_named_daemon_is_spared_with_its_family_and_a_job_of_that_name_is_not():
    processes = [
        process(11, session=10, name="tmux"),
        process(12, marks=["run"], name="tmux: server"),
        process(13, parent=12),
        process(14, session=12, marks=["run"]),
        process(15, marks=["run"]),
    ]
    assert found(*processes, spare=["tmux"]) == [11, 15]


@pytest.mark.parametrize(("child", "expected"), [(10, [10, 11]), (None, [])])
def test_an_unsupervised_childs_session_counts_only_while_we_know_a_member(child, expected):
    listing = Listing([process(11, 10, 10), process(10), process(17, 10, zombie=True)], 1)
    entries = membership.descendants_of_unsupervised(listing, "run", 10, child, {})
    assert [entry.pid for entry in entries] == expected


def test_each_sign_is_enough_for_an_unsupervised_child_too():
    listing = Listing(TREE, 1)
    for leader, expected in [(10, [10, 11, 12, 13, 14]), (99, [10, 12, 13, 14])]:
        known = {14: 101, 15: 99}
        entries = membership.descendants_of_unsupervised(listing, "run", leader, 10, known)
        assert sorted(entry.pid for entry in entries) == expected


def test_a_spared_daemon_does_not_save_the_rest_of_a_session_that_it_does_not_lead():
    both = [process(12, 1, 20, name="tmux", marks=["run"]), process(13, 1, 20, marks=["run"])]
    assert found(*both, spare=["tmux"]) == [13]


def test_only_the_runs_own_stages_have_an_index():
    run = RunIdentity("run", [STAGE], {}, adopted=[Leader(30, True)])
    assert membership.members_of(run, Listing(TREE, 1)).stage_by_group == {10: 0}


def test_the_unmarked_are_the_live_processes_that_have_no_mark():
    assert [entry.pid for entry in Listing(TREE, 1).unmarked] == [10, 11, 13, 14, 15]


def test_a_walk_names_each_parent_and_ends_although_the_links_form_a_cycle():
    children = {1: [2], 2: [3], 3: [1]}
    assert [*membership.walk_tree([1], children.get)] == [(1, None), (2, 1), (3, 2)]
