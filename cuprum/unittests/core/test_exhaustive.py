import pytest

from cuprum._core import reducer
from cuprum.unittests.core.explorer import explore
from cuprum.unittests.support import ROOT


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_every_reachable_state_keeps_the_promises_and_can_end(stages):
    states, steps = explore(stages)
    assert f"{states:,} {steps:,}" in " ".join((ROOT / "docs/proofs.rst").read_text().split())


def test_the_search_notices_a_second_termination(monkeypatch):
    monkeypatch.setattr(reducer, "termination_targets", lambda phases, failed: range(len(phases)))
    with pytest.raises(AssertionError):
        explore(2)


def test_the_search_notices_a_wait_without_end(monkeypatch):
    monkeypatch.setattr(reducer, "_give_up", lambda state, now, out: state)
    with pytest.raises(AssertionError, match="cannot reach the end"):
        explore(1)
