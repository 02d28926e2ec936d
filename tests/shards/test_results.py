import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import EncodeError, wrappers
from spacecodec.replay import RecordTransitions, ReplayBuffer
from spacecodec.vector import AsyncVectorEnv, ConcatVectorEnv
from tests.envs import WIDE, Objectives, Sampler, Wanderer, nested_space, ragged_space
from tests.helpers import assert_same, assert_same_rollout, times
from tests.shards.envs import SIZES, Clocks, cartpoles, clocks, synced
from tests.strategies import all_spaces
from tests.wrappers.plays import play, ppo_stack

N = sum(SIZES)
ONES = np.ones(N, int)
in_process = partial(ConcatVectorEnv, num_workers=0)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_shards_of_single_environments_equal_one_large_one(make_any, mode):
    env_fns = [partial(Wanderer, nested_space(), nested_space())] * N
    envs, oracle = make_any(synced(env_fns, autoreset_mode=mode)), SyncVectorEnv(env_fns, autoreset_mode=mode)
    assert (envs.num_envs, envs.shards) == (N, (range(2), range(2, 3), range(3, 6)))
    assert (envs.observation_space, envs.action_space) == (oracle.observation_space, oracle.action_space)
    assert envs.metadata["autoreset_mode"] is mode
    assert_same_rollout(envs, oracle, 30)


def test_values_of_no_fixed_size_go_both_ways(make_both):
    space = ragged_space()
    del space.spaces["custom"]
    env_fns = [partial(Wanderer, space, space)] * N
    assert_same_rollout(make_both(synced(env_fns)), SyncVectorEnv(env_fns), 10)


@settings(max_examples=times(100))
@given(all_spaces, all_spaces)
def test_any_spaces_give_what_single_environments_do(observation_space, action_space):
    env_fns = [partial(Wanderer, observation_space, action_space)] * N
    shard_fns = [partial(AsyncVectorEnv, [env_fns[0]] * size, num_workers=0) for size in SIZES]
    with in_process(shard_fns) as envs, AsyncVectorEnv(env_fns, num_workers=0) as oracle:
        assert_same_rollout(envs, oracle, 6)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("width", [2, 3, 7, WIDE])
def test_a_shard_may_reuse_its_arrays_and_give_them_transposed(make_both, copy, width):
    envs, shards = make_both(clocks((5, 1, 19), width=width), copy=copy), [Clocks(n, width=width) for n in (5, 1, 19)]
    envs.reset(seed=7)
    for shard, rows in zip(shards, envs.shards, strict=True):
        shard.reset(seed=7 + rows.start)
    kept = []
    for _ in range(8):
        result, own = envs.step(np.ones(25, int)), [shard.step(None) for shard in shards]
        expected = [np.concatenate([each[i] for each in own]) for i in range(4)]
        kept = [*kept[: 9 * copy], (result, (expected[0], expected[1] * 1.0, expected[2], expected[3] != 0, {}))]
        for pair in kept:
            assert_same(*pair)


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.float32, ">i4", object, list])
def test_each_shard_may_keep_its_actions_which_are_not_cast(make_both, kind):
    envs = make_both(clocks())
    envs.reset()
    batches = [np.arange(N) + turn for turn in range(3)]
    for batch in batches:
        envs.step(batch.tolist() if kind is list else batch.astype(kind))
    for rows, kept in zip(envs.shards, envs.apply(getattr, "actions"), strict=True):
        assert [each.tolist() for each in kept] == [batch[rows].tolist() for batch in batches]
        assert {each.dtype.type for each in kept} == {np.dtype(int if kind is list else kind).type}


def test_many_rows_with_large_infos(make_both):
    envs = make_both([partial(Clocks, n, infos={"wide": np.full((n, 600), n)}) for n in (3000, 5)])
    envs.reset(seed=0)
    observations, *_, infos = envs.step(np.zeros(3005, int))
    assert observations[:, 0].tolist() == list(range(3005))
    assert_same(infos, {"wide": np.repeat([3000, 5], [3000, 5])[:, None].repeat(600, 1)})


def objects(*values):
    return np.fromiter(values, object)


YES, NO = True, False
JOINED = {
    "no mask anywhere": ([{"a": np.array([1, 2])}, {"a": np.array([3])}], {"a": np.array([1, 2, 3])}),
    "only one has the key": ([{}, {"a": np.array([3])}], {"a": np.array([0, 0, 3]), "_a": np.array([NO, NO, YES])}),
    "only one has a mask": (
        [{"a": np.array([0, 2]), "_a": np.array([NO, YES])}, {"a": np.array([3.5])}],
        {"a": np.array([0, 2, 3.5]), "_a": np.array([NO, YES, YES])},
    ),
    "a mask is of all that is nested in it": (
        [{"e": {"r": np.array([0.0, 2])}, "_e": np.array([NO, YES])}, {}],
        {"e": {"r": np.array([0.0, 2, 0]), "_r": np.array([NO, YES, NO])}, "_e": np.array([NO, YES, NO])},
    ),
    "about the whole shard": (
        [{"t": 0.5, "s": "x", "v": np.arange(3)}, {"t": 2, "s": "y", "v": np.arange(3) + 1}],
        {"t": np.array([0.5, 0.5, 2]), "s": objects("x", "x", "y"), "v": np.array([[0, 1, 2], [0, 1, 2], [1, 2, 3]])},
    ),
    "lists": ([{"a": [1, 2], "s": ("x", "y")}, {"a": [3], "s": ["z"]}], {"a": np.arange(1, 4), "s": objects(*"xyz")}),
    "a tuple of batches": (
        [{"a": (np.array([1, 2]), np.array([4, 5]))}, {"a": (np.array([3]), np.array([6]))}],
        {"a": (np.arange(1, 4), np.arange(4, 7))},
    ),
    "as long as one shard by chance": ([{"a": np.arange(2)}] * 2, {"a": np.array([[0, 1]] * 3)}),
    "a masked array": (
        [{"a": np.ma.array([1, 2], mask=False)}, {"a": np.array([3])}],
        {"a": objects(*np.arange(1, 4))},
    ),
    "shapes differ": (
        [{"a": np.zeros((2, 2))}, {"a": np.ones((1, 3))}],
        {"a": objects(np.zeros(2), np.zeros(2), np.ones(3))},
    ),
    "no dtype holds both": (
        [{"a": np.array([2**62 + 1, 0])}, {"a": np.array([0.5])}],
        {"a": objects(np.int64(2**62 + 1), np.int64(0), np.float64(0.5))},
    ),
    "objects that one lacks": (
        [{"s": objects("x", "y")}, {}],
        {"s": objects("x", "y", None), "_s": np.array([YES, YES, NO])},
    ),
    "its own key with an underscore": ([{"_a": np.array([7, 8])}, {"_a": np.array([9])}], {"_a": np.arange(7, 10)}),
    "nested in one and not in the other": (
        [{"a": {"b": np.array([1, 2])}}, {"a": np.array([3])}],
        {"a": objects({"b": np.int64(1)}, {"b": np.int64(2)}, np.int64(3))},
    ),
}


@pytest.mark.parametrize("case", JOINED)
def test_infos_are_joined_with_no_loss(case):
    each, expected = JOINED[case]
    with in_process([partial(Clocks, size, infos=infos) for size, infos in zip((2, 1), each, strict=True)]) as envs:
        envs.reset()
        assert_same(envs.step(np.ones(3, int))[4], expected)


def test_final_observations_in_a_whole_batch_stay_so_and_reach_wrappers(make_both):
    envs = make_both(clocks((1, 3), mode=AutoresetMode.SAME_STEP))
    doubled = wrappers.TransformObservation(envs, lambda batch: 2 * batch)
    doubled.reset(seed=0)
    for step in range(1, 5):
        _, _, ended, _, infos = doubled.step(np.ones(4, int))
        assert list(infos) == ["final_obs"] * (step > 1)
        for row in np.flatnonzero(ended):
            assert infos["final_obs"][row].tolist() == [2 * row, 2 * [2, 2, 3, 4][row]]


class Split(gymnasium.vector.VectorWrapper):
    """A Tuple of each row's seed and step, whose final observations are a whole batch with a mask."""

    def __init__(self, size):
        super().__init__(Clocks(size, AutoresetMode.SAME_STEP))
        self.single_observation_space = spaces.Tuple([spaces.Box(0, 99, ())] * 2)

    def reset(self, **arguments):
        return tuple(self.env.reset(**arguments)[0].T), {}

    def step(self, actions):
        batch, rewards, ended, truncations, infos = self.env.step(actions)
        infos = infos and {"final_obs": tuple(infos["final_obs"].T), "_final_obs": ended}
        return tuple(batch.T), rewards, ended, truncations, infos


def test_nested_final_observations_in_a_whole_batch_reach_replay():
    envs = in_process([partial(Split, 2), partial(Split, 1)])
    replay = ReplayBuffer(envs.single_observation_space, envs.single_action_space, 99, 3, seed=0)
    with RecordTransitions(envs, replay) as envs:
        envs.reset(seed=0)
        for _ in range(7):
            _, _, ended, _, infos = envs.step(np.ones(3, int))
            assert_same(infos.get("_final_obs", ended), ended)
    batch = replay.sample(200)
    assert batch.terminations.any()
    assert_same(batch.next_observations, (batch.observations[0], batch.observations[1] + 1))


def test_final_observations_of_only_the_ended_rows_are_an_error():
    with in_process([partial(Clocks, 2, infos={"final_obs": np.zeros((1, 2))})] * 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match='final_obs"]` must have a row for each'):
            envs.step(np.ones(4, int))


def test_the_end_of_an_episode_is_noted_though_its_reward_does_not_fit():
    with in_process([partial(Clocks, 2, rewards=iter([np.ones(2), None, np.ones(2)]).__next__)]) as envs:
        envs.reset()
        envs.step(np.ones(2, int))
        with pytest.raises(EncodeError, match="rewards"):
            envs.step(np.ones(2, int))
        envs.step(np.ones(2, int))
        assert envs.is_first.tolist() == [True, False]


def test_rewards_may_be_vectors(make_both):
    def shard(size):
        return AsyncVectorEnv([partial(Objectives, size, 2)] * size, num_workers=0)

    envs = make_both([partial(shard, size) for size in (2, 1)])
    envs.reset()
    assert envs.step(np.array([2, 4, 6]))[1].tolist() == [[1, 2], [2, 2], [3, 1]]
    envs.send_reset([0, 1])
    assert envs.recv().rewards.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"rewards": np.ones((2, 3))}, r"reward.*expected shape \(2,\), as the first had, got shape \(3,\)"),
        ({"rewards": np.ones(2)}, r"reward.*expected shape \(2,\), as the first had, got shape \(\)"),
        ({"rewards": np.ones(3)}, r"rewards.*expected shape \(2,\), got \(3,\)"),
        ({"terminations": False}, r"terminations.*expected shape \(2,\), got \(\)"),
        ({"truncations": np.array([0, 0.5])}, "truncations.*got 0.5"),
        ({"obs": np.zeros((1, 2))}, r"expected shape \(2, 2\), got \(1, 2\)"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(results, message):
    with in_process([partial(Clocks, 2, rewards=np.ones((2, 2))), partial(Clocks, 2, **results)]) as envs:
        envs.reset()
        with pytest.raises(EncodeError, match=message):
            envs.step(np.ones(4, int))


@settings(max_examples=times(60))
@given(st.sampled_from(AutoresetMode), st.booleans(), st.integers(0, 999))
@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
def test_wrappers_and_replay_do_what_they_do_over_single_environments(mode, lock_step, seed):
    env_fns = [partial(Wanderer, spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,)))] * N
    shard_fns = synced(env_fns, SIZES if lock_step else [1] * N, autoreset_mode=mode)

    def played(envs):
        envs = wrappers.FrameStackObservation(ppo_stack(envs), 2)
        replay = ReplayBuffer(envs.single_observation_space, envs.single_action_space, 500, N, seed=0)
        with RecordTransitions(envs, replay) as envs:
            rows = [(*batch[:4], envs.is_first, envs.is_transition) for batch in play(envs, seed, lock_step=lock_step)]
        return rows, len(replay) and tuple(replay.sample(50, n_step=2))

    assert_same(played(in_process(shard_fns)), played(AsyncVectorEnv(env_fns, num_workers=0, autoreset_mode=mode)))


def test_a_wrapper_knows_which_rows_of_a_shard_it_has_missed():
    with wrappers.RecordEpisodeStatistics(in_process(clocks())) as envs:
        envs.reset()
        envs.unwrapped.reset(options={"reset_mask": np.arange(N) == 4})
        with pytest.raises(gymnasium.error.ResetNeeded, match=r"Reset environments \[4\]"):
            envs.step(ONES)


def test_a_shard_of_ours_tells_of_its_own_restarts():
    def shard():
        return AsyncVectorEnv([partial(Sampler, spaces.Discrete(3))] * 2, max_restarts=1)

    with in_process([shard]) as envs:
        envs.reset()
        envs.apply(lambda shard: (shard.processes[1].kill(), shard.processes[1].join()))
        with pytest.warns(RuntimeWarning, match="was replaced"):
            envs.step(np.ones(2, int))
        assert envs.is_transition.tolist() == [True, False]


def test_no_python_runs_for_each_row():
    def calls(size):
        with in_process([partial(cartpoles, size)] * 2) as envs:
            actions, events = np.ones(2 * size, int), []
            envs.reset()
            sys.setprofile(lambda *event: events.append(event[1]))
            try:
                envs.reset(seed=0)
                envs.step(actions)
                envs.send(actions[:size], envs.shards[1])
                envs.recv(1)
            finally:
                sys.setprofile(None)
        return len(events)

    calls(2)  # for what happens only once
    assert calls(2) == calls(2000)
