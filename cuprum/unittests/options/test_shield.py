"""A shielded budget lets a clean-up run after the budgets around it have run out."""

import pytest

from cuprum import TimeoutExpired, Via, budget, remaining
from cuprum.unittests.support import GENEROUS, linux_only, python


@pytest.mark.parametrize("via", [None, pytest.param(Via(["env"]), marks=linux_only)])
def test_a_clean_up_runs_and_the_first_error_is_the_one_raised(run, via):
    with pytest.raises(TimeoutExpired, match="sleep"), budget(0.1):
        try:
            run(python("import time; time.sleep(30)"), via=via)
        finally:
            with budget(GENEROUS, shield=True), budget(900):
                assert 0 < remaining() <= GENEROUS
                cleaned = run(python("print('clean')"), via=via)
            assert remaining() == 0
    assert cleaned.stdout.strip() == "clean"


def test_it_has_a_deadline_of_its_own(run):
    with budget(900), budget(0.1, shield=True), pytest.raises(TimeoutExpired) as caught:
        run(python("import time; time.sleep(30)"))
    assert (caught.value.clock, caught.value.timeout) == ("budget", 0.1)


@pytest.mark.parametrize("via", [None, pytest.param(Via(["env"]), marks=linux_only)])
def test_the_error_of_a_spent_budget_names_it(run, via):
    with budget(0), pytest.raises(TimeoutExpired, match="shield=True"):
        run(python("pass"), via=via)


def test_shield_must_be_a_bool():
    with pytest.raises(TypeError, match="shield"), budget(1, shield="no"):
        pass
