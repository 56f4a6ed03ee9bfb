"""A session's block can be left by a finalizer or a forked child, neither of which can wait."""

from cuprum.unittests.support import run_program


def test_a_session_that_is_collected_on_our_own_thread_stops_its_jobs():
    assert run_program("session/collected_on_our_thread") == ["True", "[]"]


def test_a_session_in_a_coroutine_that_is_thrown_away_stops_its_jobs():
    assert run_program("session/abandoned_coroutine") == ["[]"]


def test_a_forked_child_leaves_the_block_quietly_and_the_jobs_go_on():
    assert run_program("session/fork_in_the_block") == ["0", "True"] * 2


def test_a_forked_child_does_not_wait_for_a_script_in_another_thread_of_its_parent(tmp_path):
    assert run_program("session/fork_beside_a_script", tmp_path) == ["7"]
