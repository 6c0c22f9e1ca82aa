import pytest

from buffer.policy import Cohort, choose_batch
from tests.support.rig import rules


def first(version, size=1):
    return Cohort(version, False, size)


def second(version, size=1):
    return Cohort(version, True, size)


def choose(ready, running, step, policy="wait", early=False, batch_size=1):
    return choose_batch(
        ready, running, step, rules(batch_size=batch_size, bound=2, on_stale=policy), early=early
    )


def test_a_batch_is_full_and_oldest_first():
    assert choose([first(1, 5), first(0)], [], 2, batch_size=3) == [first(0), first(1, 2)]
    assert choose([first(1, 2)], [], 2, batch_size=3) is None


@pytest.mark.parametrize("policy", ["wait", "requeue", "drop"])
def test_a_group_over_the_bound_is_never_chosen(policy):
    assert choose([first(0)], [], 4, policy) is None


def test_wait_looks_ahead_past_a_quick_newer_group():
    assert choose([first(1)], [first(0, 2)], 2) is None
    assert choose([first(1)], [first(0, 1)], 2) == [first(1)]


def test_wait_takes_the_batch_when_no_waiting_could_help():
    assert choose([first(1)], [first(0, 3)], 2) == [first(1)]


def test_requeue_waits_for_second_attempts_alone_and_takes_them_first():
    assert choose([first(1)], [first(0)], 3, "requeue") == [first(1)]
    assert choose([first(1)], [second(0)], 3, "requeue") is None
    assert choose([first(0), second(1)], [], 3, "requeue") == [second(1)]


@pytest.mark.parametrize("policy", ["requeue", "drop"])
def test_nothing_is_given_up_while_the_trainer_is_still_busy(policy):
    assert choose([first(1)], [first(0)], 3, policy, early=True) is None
    assert choose([first(1)], [first(0)], 3, policy) == [first(1)]
