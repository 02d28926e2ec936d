"""RecordTransitions against a plain loop over what the caller received."""

from functools import cache, partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import EncodeError, wrappers
from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.replay import RecordTransitions, ReplayBuffer
from tests.agents.envs import Colony
from tests.envs import Counter, Objectives, counters, fail
from tests.helpers import assert_same, times
from tests.replay.oracle import NUMBER, Oracle
from tests.strategies import all_spaces, seeds
from tests.systems import QUICK
from tests.wrappers.plays import in_process, modes, play, wanderers


def recording(envs, capacity=1000, **options):
    spaces = envs.single_observation_space, envs.single_action_space
    return RecordTransitions(envs, ReplayBuffer(*spaces, capacity, envs.num_envs, seed=0, **options))


def follow(envs, oracle, seed, **options):
    """Play, and fill the oracle from the flags and the mode alone."""
    mode, ended = envs.metadata["autoreset_mode"], set()
    batch_space = cache(partial(gymnasium.vector.utils.batch_space, envs.single_observation_space))
    for batch in play(envs, seed, **options):
        space = batch_space(len(batch.env_ids))
        for row, (env_id, observation) in enumerate(
            zip(batch.env_ids, iterate(space, batch.observations), strict=True)
        ):
            if batch.resets[row] or (batch.new[row] and env_id in ended):
                oracle.start(env_id, observation)
                ended.discard(env_id)
            elif batch.new[row]:
                flags = batch.terminations[row], batch.truncations[row]
                has_final = any(flags) and mode is AutoresetMode.SAME_STEP
                (action,) = (batch.infos["final_info"] if has_final else batch.infos)["action"][row]
                last = batch.infos["final_obs"][row] if has_final else observation
                oracle.add(env_id, action, batch.rewards[row], last, *flags)
                if has_final:
                    oracle.start(env_id, observation)
                elif any(flags):
                    ended.add(env_id)
        yield


@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
@settings(max_examples=times(150))
@given(all_spaces, all_spaces, modes, st.sampled_from([None, None, 1, 3]), st.sampled_from([3, 11, 200]), seeds)
def test_calls_in_any_order_record_what_happened(observation_space, action_space, mode, stack, capacity, seed):
    with recording(in_process(wanderers(observation_space, action_space), autoreset_mode=mode), capacity) as inner:
        envs = wrappers.FrameStackObservation(inner, stack) if stack else inner
        oracle, random = Oracle(envs.single_observation_space, action_space, capacity), np.random.default_rng(seed)
        for call, _ in enumerate(follow(envs, oracle, seed)):
            if call % 5 == 4:
                oracle.check_draws(inner.replay, random, stack)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_it_records_from_workers(make, mode, copy):
    space = spaces.Box(0, 1, (2000,))
    envs = recording(make(wanderers(space, NUMBER), autoreset_mode=mode, copy=copy), 30)
    oracle = Oracle(space, NUMBER, 30)
    list(follow(envs, oracle, 1, calls=100))
    oracle.check_all(envs.replay, n_step=2)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "cls", [gymnasium.vector.SyncVectorEnv, partial(gymnasium.vector.AsyncVectorEnv, context=QUICK)]
)
def test_it_records_over_gymnasiums_vector_environments(cls, mode):
    with recording(cls(wanderers(NUMBER, NUMBER), autoreset_mode=mode), 30) as inner:
        envs = wrappers.FrameStackObservation(inner, 3)
        oracle = Oracle(envs.single_observation_space, NUMBER, 30)
        list(follow(envs, oracle, 1, lock_step=True, masks=False))
    oracle.check_all(inner.replay, n_step=2, stack=3)


def stored(replay):
    """Of Counters, oldest first: the label, episode and step, the action, and the flags. The pairs must be true."""
    batch = replay.sample(40 * len(replay))
    before, after = batch.observations, batch.next_observations
    assert_same(after[:, :4], np.column_stack([before[:, :2], before[:, 2] + 1, batch.actions]))
    rows = np.column_stack([before[:, :3], batch.actions, batch.terminations, batch.truncations])
    return list(map(tuple, rows[np.unique(batch.ids, return_index=True)[1]].tolist()))


def test_beneath_a_normaliser_it_stores_raw_observations_and_vector_rewards():
    with wrappers.NormalizeObservation(inner := recording(in_process([partial(Objectives, 7)] * 2))) as envs:
        envs.reset()
        envs.step([4, 4])
    assert stored(inner.replay) == [(7, 1, 0, 4, 0, 0)] * 2
    assert inner.replay.sample(1).rewards.tolist() == [[2, 7]]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.filterwarnings("ignore:.*worker:RuntimeWarning")
def test_a_restart_cuts_the_episode_off(make, mode):
    envs = recording(make(counters(1), num_workers=1, max_restarts=1, autoreset_mode=mode))
    envs.reset()
    envs.step([1])
    envs.unwrapped.processes[0].kill()
    assert envs.step([2])[3].all()
    for action in (3, 4):
        envs.step([action])
    after = {AutoresetMode.SAME_STEP: [(0, 3), (1, 4)], AutoresetMode.NEXT_STEP: [(0, 4)]}.get(mode, [(1, 4)])
    assert stored(envs.replay) == [(0, 1, 0, 1, 0, 1), *[(0, 1, *pair, 0, 0) for pair in after]]


class Brittle(gymnasium.Wrapper):
    """It can raise once the environment has already moved."""

    breaks = False

    def step(self, action):
        return self.checked(super().step(action))

    def reset(self, **arguments):
        return self.checked(super().reset(**arguments))

    def checked(self, result):
        breaks, self.breaks = self.breaks, False
        return fail() if breaks else result


def test_a_step_that_raises_cuts_only_its_own_episode_off(make_both):
    envs = recording(make_both([lambda make=make: Brittle(make()) for make in counters(2)]))
    envs.reset()
    envs.step([1, 1])
    envs.set_attr("breaks", True, env_ids=[0])
    with pytest.raises(KeyError, match="broke"):
        envs.step([2, 2])
    envs.step([3, 3])
    envs.step([4, 4])
    assert sorted(stored(envs.replay)) == [(0, 1, 0, 1, 0, 1), (0, 1, 3, 4, 0, 0)] + [
        (1, 1, i, i + 1, 0, 0) for i in range(4)
    ]


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_reset_that_raises_cuts_the_episode_off(make_both, is_sent):
    envs = recording(make_both([lambda: Brittle(Counter())]))
    envs.reset()
    envs.step([1])
    envs.set_attr("breaks", True)
    with pytest.raises(KeyError, match="broke"):
        (envs.send_reset(), envs.recv()) if is_sent else envs.reset()
    envs.step([2])
    envs.step([3])
    assert stored(envs.replay) == [(0, 1, 0, 1, 0, 1), (0, 2, 1, 3, 0, 0)]
    envs.unwrapped.step([4])
    with pytest.raises(ResetNeeded, match="RecordTransitions has missed a result"):
        envs.step([5])


def test_over_gymnasium_a_refused_step_is_never_taken_for_the_one_under_way():
    beneath = wrappers.RecordEpisodeStatistics(gymnasium.vector.AsyncVectorEnv(counters(1), context=QUICK))
    with recording(beneath) as envs:
        envs.reset()
        envs.step_async([1])
        with pytest.raises(AlreadyPendingCallError):
            envs.step_async([2])
        envs.step_wait()
        envs.step([3])
    assert stored(envs.replay) == [(0, 1, 1, 3, 0, 0)]


def test_the_plain_0_of_gymnasiums_autoreset_need_not_be_a_vector():
    with recording(gymnasium.vector.AsyncVectorEnv([partial(Objectives, 7, 1)], context=QUICK)) as envs:
        envs.reset()
        for _ in range(3):
            envs.step([4])
    assert envs.replay.sample(1).rewards.tolist() == [[2, 7]]


def test_neither_a_refused_step_nor_the_caller_changes_an_action_that_is_under_way():
    with wrappers.RecordEpisodeStatistics(inner := recording(in_process(counters(1)))) as envs:
        envs.reset()
        envs.step_async(actions := np.array([1]))
        actions[:] = 2
        for call in (envs.step_async, envs.step, inner.step):
            with pytest.raises(AlreadyPendingCallError):
                call(actions)
        envs.step_wait()
        with pytest.raises(EncodeError, match=r"\['actions'\].*0\.5"):
            envs.step([0.5])
        envs.step([3])
    assert stored(inner.replay) == [(0, 1, 0, 1, 0, 0), (0, 1, 1, 3, 0, 0)]


def test_a_step_whose_start_or_action_went_unseen_is_left_out(tmp_path):
    with in_process(counters(1)) as bare:
        bare.reset()
        envs = recording(bare)
        envs.step([1])
        envs.step([2])
        bare.send([3])
        envs.recv()
        envs.step([4])
        envs.replay.save(tmp_path)
        envs.replay.load(tmp_path)
        envs.step([5])
        envs.step([6])
        envs.step([7])
    assert stored(envs.replay) == [(0, 1, step, step + 1, 0, step < 5) for step in (1, 3, 5, 6)]
    assert set(envs.replay.sample(50, stack=2).actions) == {7}


def test_steps_after_an_end_without_a_reset_go_on_from_there_but_no_return_crosses_it():
    with recording(in_process(counters(1, [1]), autoreset_mode="Disabled")) as envs:
        envs.reset()
        envs.step([2])
        envs.step([4])
    assert stored(envs.replay) == [(0, 1, 0, 2, 1, 0), (0, 1, 1, 4, 1, 0)]
    assert set(envs.replay.sample(50, n_step=2).rewards) == {1, 2}


def test_extras_go_with_the_next_actions():
    with recording(in_process(counters(3, [2, 3, 4])), extras={"self": NUMBER, "note": spaces.Text(3)}) as envs:
        envs.reset()
        for action in range(1, 30):
            ids = [2, 0] if action % 2 else [1]
            with pytest.raises(ValueError, match=r"Call `record` before each step.*'note'"):
                envs.send([action] * len(ids), ids)
            envs.record(note=[str(i) for i in ids], self=(given := np.full(len(ids), action)))
            given[:] = 0
            envs.send([action] * len(ids), ids)
            if action % 2 == 0:
                envs.recv()
        envs.recv()
        with pytest.raises(ValueError, match="needs the extras"):
            envs.record(note=["a"])
    batch = envs.replay.sample(200)
    assert_same(batch.extras, {"self": batch.actions, "note": tuple(map(str, batch.observations[:, 0]))})


def test_two_sources_never_mix_their_episodes():
    with (
        recording(in_process(counters(1))) as one,
        RecordTransitions(in_process([partial(Counter, 9)]), one.replay) as two,
    ):
        one.reset()
        one.step([1])
        with pytest.raises(ValueError, match="no episode to add to"):
            one.replay.add(0, 0, np.zeros(5), False, False)
        two.reset()
        with pytest.raises(ResetNeeded, match="another wrapper"):
            one.step([2])
        two.step([3])
    assert stored(one.replay) == [(0, 1, 0, 1, 0, 1), (9, 1, 0, 3, 0, 0)]


def test_a_buffer_for_other_environments_is_refused():
    with in_process(counters(2)) as envs:
        with pytest.raises(ValueError, match="num_envs=1, and there are 2"):
            RecordTransitions(envs, ReplayBuffer(envs.single_observation_space, envs.single_action_space, 5))
        with pytest.raises(
            ValueError, match=r"observations is Box int64 \[2, 5\] in the buffer, and Box int64 \[5\] in"
        ):
            RecordTransitions(envs, ReplayBuffer(envs.observation_space, envs.single_action_space, 5, 2))


class LoggedColony(Colony):
    """It tells an oracle what really happens to each agent."""

    def __init__(self, oracles, number):
        super().__init__()
        self.oracles, self.number = oracles, number

    def reset(self, seed=None, options=None):
        observations, infos = super().reset(seed, options)
        for agent in self.agents:
            self.oracles[0].start((self.number, agent), observations[agent])
        return observations, infos

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        for agent in self.possible_agents:
            if agent in actions:
                results = rewards[agent], observations[agent], terminations[agent], truncations[agent]
                self.oracles[0].add((self.number, agent), actions[agent], *results)
            elif agent in self.agents:
                self.oracles[0].start((self.number, agent), observations[agent])
        return observations, rewards, terminations, truncations, infos


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_an_agent_that_leaves_has_its_own_flags_at_once_and_its_absence_is_not_stored(mode):
    oracles = []
    env_fns = [lambda number=number: LoggedColony(oracles, number) for number in range(2)]
    with recording(AgentsAsEnvs(ParallelVectorEnv(env_fns, num_workers=0, autoreset_mode=mode)), 25) as envs:
        oracles.append(Oracle(envs.single_observation_space, envs.single_action_space, 25))
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for _ in range(40):
            envs.step(envs.action_space.sample())
            oracles[0].check_all(envs.replay, n_step=3)
