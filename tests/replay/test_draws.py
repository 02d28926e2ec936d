"""What is drawn, and how often."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from spacecodec.replay import ReplayBuffer
from tests.envs import nested_space
from tests.helpers import assert_same, times
from tests.replay.oracle import NUMBER, Oracle, counting, fill, filled
from tests.strategies import all_spaces, fixed_spaces, seeds


@settings(max_examples=times(300))
@given(all_spaces | fixed_spaces, all_spaces, st.none() | all_spaces, seeds)
def test_every_kind_of_draw_equals_the_oracle(observation_space, action_space, extra, seed):
    random, extras = np.random.default_rng(seed), None if extra is None else {"z": extra, "a": spaces.Discrete(3)}
    capacity, num_envs = random.choice([1, 2, 7, 16]), random.integers(1, 5)
    replay = ReplayBuffer(observation_space, action_space, capacity, num_envs, extras=extras, seed=seed)
    oracle = Oracle(observation_space, action_space, capacity, extras)
    for call, _ in enumerate(fill(replay, oracle, random, 60, [(), (), (2,), (2, 3)][seed % 4])):
        if call % 6 == 0:
            oracle.check_draws(replay, random)


@pytest.mark.parametrize("seed", range(times(40)))
def test_a_small_ring_that_wraps_many_times_keeps_just_the_newest(seed):
    random = np.random.default_rng(seed)
    capacity, num_envs = random.integers(1, 40), random.integers(1, 12)
    replay, oracle = ReplayBuffer(NUMBER, NUMBER, capacity, num_envs, seed=seed), Oracle(NUMBER, NUMBER, capacity)
    for call, _ in enumerate(fill(replay, oracle, random, 600)):
        if call % 40 == 39 and oracle.all:
            oracle.check_all(replay, n_step=3)


@pytest.mark.parametrize("width", [1025, 7056, 40_001])
def test_large_batches_which_go_round_the_cache_are_right(width):
    space = spaces.Dict(a=spaces.Box(0, 255, (3,), np.uint8), b=spaces.Box(0, 255, (width,), np.uint8))
    replay, oracle = filled(space, num_envs=10)
    oracle.check(replay.sample((3 << 20) // width))
    oracle.check_sequences(replay.sample_sequences((1 << 20) // width, 3))


def test_a_batch_and_views_of_it_are_the_callers_for_good():
    replay, oracle = filled(spaces.Box(0, 1, (100,)))
    kept, view = replay.sample(64), replay.sample(64).observations[5:]
    before = view.copy()
    for _ in range(5):
        batch = replay.sample(64)
        oracle.check(batch)
        for array in (*batch[:7], *batch[8:]):
            assert array.flags.carray
            array[...] = 1
    oracle.check(kept)
    assert_same(view, before)


def assert_in_proportion(ids, weights):
    counts, weights = np.bincount(ids, minlength=len(weights)), np.asarray(weights, float)
    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], weights[weights > 0] / weights.sum() * len(ids)).pvalue > 1e-4


@pytest.mark.parametrize(("capacity", "calls"), [(2, 30), (13, 200), (32, 200), (500, 60)])
@pytest.mark.parametrize("stack", [None, 2])
def test_draws_are_uniform_or_in_proportion_to_priority(capacity, calls, stack):
    replay, oracle = filled(NUMBER, capacity + 3 * bool(stack), calls=calls, seed=capacity)
    ids = np.arange(len(oracle.all))
    is_drawable = np.isin(ids, [each.id for each in oracle.drawable(stack)])
    assert_in_proportion(replay.sample(20_000, stack=stack).ids, is_drawable)
    assert_in_proportion(replay.sample(20_000, stack=stack, beta=1).ids, is_drawable)
    priorities = np.random.default_rng(0).uniform(0.1, 3, len(ids)) * (ids != ids[-1] - 2)
    replay.set_priorities(ids, priorities)
    batch = replay.sample(20_000, stack=stack, beta=0.4)
    assert_in_proportion(batch.ids, priorities * is_drawable)
    weights = (len(replay) * priorities[batch.ids] / priorities[-len(replay) :].sum()) ** -0.4
    np.testing.assert_allclose(batch.weights, weights / weights.max())
    assert batch.weights.max() == 1
    assert_in_proportion(replay.sample(20_000, stack=stack).ids, is_drawable)


def test_sequences_start_uniformly_or_by_priority_and_have_their_starts_weight():
    replay = counting(9, 9, length=3)
    assert_in_proportion(replay.sample_sequences(9000, 4).ids[:, 0], np.ones(9))
    replay.set_priorities(range(9), range(1, 10))
    batch = replay.sample_sequences(9000, 4, beta=1)
    assert_in_proportion(batch.ids[:, 0], range(1, 10))
    np.testing.assert_allclose(batch.weights, batch.mask / (batch.ids[:, :1] + 1))
    replay.set_priorities(batch.ids, 1.0 + (batch.ids == 8))
    assert_in_proportion(replay.sample(9000, beta=1).ids, [1] * 8 + [2])


def test_a_new_transition_has_the_highest_priority_so_far_and_an_overwritten_id_is_ignored():
    replay = counting(3, 3)
    replay.set_priorities([0, 1, 2, 1], [7, 5, 2, 1])
    replay.add(0, 1, 4, False, False)
    replay.set_priorities([0], [1000])
    replay.add(0, 1, 5, False, False)
    assert_in_proportion(replay.sample(9000, beta=1).ids, [0, 0, 2, 7, 7])


@pytest.mark.parametrize(
    ("ids", "priorities", "message"),
    [
        *[([0, 1], [9, wrong], "must be a number from 0") for wrong in (-1, np.inf, np.nan, 1e300)],
        ([0, 3], [9, 1], "no transition with the id 3"),
        ([0, 1], [9], r"shapes are \(1,\) and \(2,\)"),
        ([0.5, 1], [9, 1], "0.5"),
        ([0, 1], ["9", "1"], "priorities"),
    ],
)
def test_a_wrong_priority_changes_nothing(ids, priorities, message):
    replay = counting(5, 3)
    with pytest.raises(ValueError, match=message):
        replay.set_priorities(ids, priorities)
    replay.add(0, 1, 4, False, False)
    assert (replay.sample(200, beta=1).weights == 1).all()


def test_priorities_that_were_huge_leave_no_trace_in_the_sums():
    replay = counting(7, 10)
    replay.set_priorities(np.arange(3, 10)[:, None], np.full(7, 1e30, np.float32))
    replay.set_priorities(range(3, 10), [0, 1e-20, 0, 0, 3e-20, 0, 0])
    assert_in_proportion(replay.sample(4000, beta=1).ids, [0, 0, 0, 0, 1, 0, 0, 3])


def test_those_that_lack_frames_cannot_hold_a_draw_up():
    replay = counting(5, 10)
    replay.set_priorities(range(5, 10), [1e200, 1e200, 1e200, 1, 3])
    assert_in_proportion(replay.sample(4000, stack=4, beta=1).ids, [0] * 8 + [1, 3])
    assert set(replay.sample(50, stack=5).ids) == {9}
    with pytest.raises(ValueError, match="still has its 6 frames"):
        replay.sample(1, stack=6)
    replay.set_priorities(range(5, 10), np.zeros(5))
    with pytest.raises(ValueError, match="every priority is 0"):
        replay.sample(1, beta=1)


def test_the_seed_decides_the_draws():
    one, same, other = (counting(50, 50, seed=seed).sample(20) for seed in (1, 1, 2))
    assert_same(one, same)
    assert one.ids.tolist() != other.ids.tolist()


def test_an_empty_buffer_says_so_and_an_empty_draw_is_a_batch():
    replay = counting(5, 0)
    replay.start([0])
    for draw in (lambda: replay.sample(1), lambda: replay.sample(1, beta=1), lambda: replay.sample_sequences(1, 2)):
        with pytest.raises(ValueError, match="is empty"):
            draw()
    assert filled(nested_space())[0].sample(0, n_step=2, stack=2, beta=1).observations["items"].shape == (0, 2, 2)


@pytest.mark.parametrize(
    "wrong",
    [
        {"n": -1},
        {"n": 1.5},
        {"n_step": 0},
        {"n_step": True},
        {"stack": 0},
        {"gamma": 99},
        {"gamma": np.nan},
        {"beta": -1},
    ],
    ids=str,
)
def test_a_wrong_argument_of_a_draw_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(wrong))}` must be"):
        counting(5, 3).sample(**{"n": 1, **wrong})


def test_a_return_may_run_to_the_end_of_its_episode():
    batch = counting(100, 100, length=50).sample(64, n_step=10**9, gamma=1)
    assert_same(batch.rewards, 50.0 - batch.ids % 50)
