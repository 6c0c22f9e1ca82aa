"""Turn credit, against values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from buffer.messages import Span, TokenSequence, Trajectory, Transition
from tests.trainer.learner.test_learner import make_group, samples_of


def episode(*rewards, sequences=None):
    """Turn n has n + 1 tokens. `sequences` says which sequence each turn is in."""
    sequences = sequences or [0] * len(rewards)
    turns = [Transition(sequences[n], 10 * n + 1, 11 * n + 2, reward) for n, reward in enumerate(rewards)]
    made = []
    for index in range(max(sequences) + 1):
        spans = [Span(turn.start, turn.end, 0) for turn in turns if turn.sequence == index]
        logprobs = np.zeros(sum(span.end - span.start for span in spans), np.float32)
        made.append(TokenSequence(np.zeros(spans[-1].end, np.int32), logprobs, spans))
    return Trajectory(sequences=made, reward=sum(rewards), transitions=turns)


def advantages(*episodes, credit="turn", advantage="centred"):
    """Of each sampled token, for each sequence that is trained on."""
    group = replace(make_group([], []), trajectories=list(episodes))
    samples = samples_of([group], credit=credit, advantage=advantage)
    return [sample.advantages[sample.sequence.sampled()].tolist() for sample in samples]


def test_each_turn_is_credited_with_what_followed_it_less_the_groups_mean():
    # The returns are (4, 3, 3), (2, 2, 0) and (3, 1, 0), and their means 3, 2 and 1.
    assert advantages(episode(1, 0, 3), episode(0, 2, 0), episode(2, 1, 0)) == [
        [1, 1, 1, 2, 2, 2],
        [-1, 0, 0, -1, -1, -1],
        [0, -1, -1, -1, -1, -1],
    ]


def test_grpo_divides_by_the_deviation_of_each_turn():
    # The returns are (6, 1), (4, 2) and (2, 3), with deviations of 2 and 1. The middle one has no advantage.
    first, last = advantages(episode(5, 1), episode(2, 2), episode(-1, 3), advantage="grpo")
    assert first + last == pytest.approx([1, -1, -1, -1, 1, 1], abs=1e-5)


def test_equal_totals_teach_nothing_by_episode_and_something_by_turn():
    assert advantages(episode(1, 0), episode(0, 1), credit="episode") == []
    assert advantages(episode(1, 0), episode(0, 1)) == [[0, -0.5, -0.5], [0, 0.5, 0.5]]


def test_an_episode_that_has_ended_stays_in_the_baseline_with_its_last_return():
    # The returns are (4) and (2, 1), so the second turn is measured against the mean of 4 and 1.
    assert advantages(episode(4), episode(1, 1)) == [[1], [-1, -1.5, -1.5]]


def test_turns_in_several_sequences_keep_their_credit():
    split = episode(1, 0, 3, sequences=[0, 1, 0])
    assert advantages(split, episode(0, 2, 0))[:2] == [[1, 1.5, 1.5, 1.5], [0.5, 0.5]]


def test_a_trajectory_with_no_record_of_turns_is_credited_as_a_whole():
    stored = [replace(one, transitions=[]) for one in (episode(1, 2), episode(0, 1))]
    assert advantages(*stored) == [[1, 1, 1], [-1, -1, -1]]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 2)), min_size=2, max_size=5))
def test_a_reward_at_the_end_alone_gives_what_episode_credit_gives(shapes):
    episodes = [episode(*[0] * earlier, reward) for earlier, reward in shapes]
    assert advantages(*episodes, advantage="grpo") == advantages(
        *episodes, advantage="grpo", credit="episode"
    )
