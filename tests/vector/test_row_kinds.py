"""`is_first` and `is_transition`."""

import copy
import operator
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from spacecodec import EncodeError, wrappers
from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.vector import AsyncVectorEnv, Steps
from tests.envs import counters, fail
from tests.vector.conftest import USUAL
from tests.vector.logging_envs import Logging, LoggingAgents
from tests.vector.row_kinds import check_row_kinds


def wrapped(envs):
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(envs), np.copy)


class PassingOn(VectorWrapper):
    """Another library's wrapper that passes on what the machine uses, so that ours must infer the kinds of rows."""

    send, send_reset, recv, pending_ids = [
        property(operator.attrgetter(f"env.{name}")) for name in ("send", "send_reset", "recv", "pending_ids")
    ]


FRONT_ENDS = {
    "AsyncVectorEnv": (Logging, AsyncVectorEnv, []),
    "wrappers": (Logging, AsyncVectorEnv, [wrapped]),
    "ParallelVectorEnv": (LoggingAgents, ParallelVectorEnv, []),
    "AgentsAsEnvs": (LoggingAgents, ParallelVectorEnv, [AgentsAsEnvs]),
    "through Gymnasium's wrapper": (LoggingAgents, ParallelVectorEnv, [AgentsAsEnvs, PassingOn, wrapped]),
    "wrapped agents": (LoggingAgents, ParallelVectorEnv, [wrappers.Wrapper, AgentsAsEnvs, wrapped]),
}


@pytest.mark.parametrize("setting", [*USUAL, "in-process"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_flags_agree_with_what_the_environments_logged(front_end, mode, setting):
    env_class, cls, layers = FRONT_ENDS[front_end]
    options = {**USUAL[setting], "max_restarts": 99} if setting in USUAL else {"num_workers": 0}

    def make(env_fns):
        envs = cls(env_fns, autoreset_mode=mode, **options)
        for layer in layers:
            envs = layer(envs)
        return envs

    check_row_kinds(make, env_class, may_restart=setting in USUAL, examples=10)


class GoesOn(gymnasium.Wrapper):
    """Gymnasium's class refuses to step past the end of an episode, so this one has none."""

    def step(self, action):
        observation, reward, _, _, info = self.env.step(action)
        return observation, reward, False, False, info


@pytest.mark.parametrize("mode", AutoresetMode)
def test_they_agree_too_over_a_vector_environment_of_gymnasiums(mode):
    inside = GoesOn if mode is AutoresetMode.DISABLED else gymnasium.Wrapper

    def make(env_fns):
        return wrapped(SyncVectorEnv([lambda fn=fn: inside(fn()) for fn in env_fns], autoreset_mode=mode))

    check_row_kinds(make, may_restart=False)


def flags(source):
    return source.is_first.tolist(), source.is_transition.tolist()


@pytest.fixture
def envs():
    """Environment 0 has ended its episode."""
    with AsyncVectorEnv(counters(2, [1, 9]), num_workers=0) as envs:
        envs.reset()
        envs.step([0, 0])
        yield envs


def test_the_flags_are_the_callers_to_keep_and_outlast_close(envs):
    kept = envs.is_first, envs.is_transition
    envs.step([0, 0])
    envs.is_first[:] = envs.is_transition[:] = True
    envs.close()
    assert [(each.dtype, each.tolist()) for each in kept] == [(bool, [False, False]), (bool, [True, True])]
    assert flags(envs) == ([True, False], [False, True])


CLONES = [
    copy.copy,
    copy.deepcopy,
    lambda steps: steps._replace(infos={}),
    *[lambda steps, protocol=protocol: pickle.loads(pickle.dumps(steps, protocol)) for protocol in (0, 5)],
    getattr(copy, "replace", copy.copy),
]


@pytest.mark.parametrize("clone", CLONES)
def test_steps_unpack_into_six_and_keep_their_flags(envs, clone):
    envs.send([0, 0])
    steps = envs.recv(env_ids=[1, 0])
    envs.reset()
    *_, env_ids = twin = clone(steps)
    assert (type(twin), len(twin), env_ids.tolist()) == (Steps, 6, [1, 0])
    assert flags(twin) == flags(steps) == ([False, True], [True, False])


def test_the_flags_of_steps_can_be_replaced_like_a_field(envs):
    envs.send([0, 0])
    steps = envs.recv()
    assert flags(steps._replace(is_first=np.zeros(2, bool))) == ([False, False], [False, True])
    assert flags(steps) == ([True, False], [False, True])


def test_steps_that_were_built_from_six_fields_do_not_guess_their_flags(envs):
    envs.send([0, 0])
    with pytest.raises(AttributeError, match="built from its six fields"):
        _ = Steps(*envs.recv()).is_first


@pytest.mark.parametrize("between", [VectorWrapper, wrappers.Wrapper])
def test_a_wrapper_that_is_put_on_late_knows_the_rows_before_it(envs, between):
    stacked = wrappers.RecordEpisodeStatistics(between(envs))
    assert flags(stacked) == ([False, False], [True, True])
    stacked.step([0, 0])
    assert (flags(stacked), stacked.episode_lengths.tolist()) == (([True, False], [False, True]), [0, 1])


def test_a_wrapper_of_another_library_that_changes_the_mode_is_believed():
    class ResetsAtOnce(VectorWrapper):
        metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

        def step(self, actions):
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            observations, _ = self.env.reset(options={"reset_mask": terminations | truncations})
            return observations, rewards, terminations, truncations, infos

    envs = wrappers.Wrapper(ResetsAtOnce(AsyncVectorEnv(counters(2, [1, 9]), num_workers=0, autoreset_mode="Disabled")))
    envs.reset()
    envs.step([0, 0])
    assert flags(envs) == ([True, False], [True, True])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_rows_of_on_step_are_transitions_and_open_no_episode(mode):
    class Log(wrappers.Wrapper):
        def on_step(self, steps):
            seen.extend(zip(*flags(steps), strict=True))

    envs, seen = Log(AsyncVectorEnv(counters(2, [1, 9]), num_workers=0, autoreset_mode=mode)), []
    envs.reset()
    for _ in range(2):
        envs.step([0, 0])
    assert seen == [(False, True)] * (3 if mode == "NextStep" else 4)


def test_a_subclass_may_keep_an_attribute_of_its_own_under_either_name(envs):
    class Recurrent(wrappers.Wrapper):
        def on_reset(self, observations, env_ids):
            self.is_first = env_ids.tolist()

    recurrent = Recurrent(envs)
    recurrent.step([0, 0])
    assert (recurrent.is_first, recurrent.is_transition.tolist()) == ([0], [False, True])


class LosesALife:
    """Ends an episode at its second step, though the environment goes on."""

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        return observations, rewards, terminations | (observations[:, 2] == 2), truncations, infos


@pytest.mark.parametrize("base", [VectorWrapper, wrappers.Wrapper, AsyncVectorEnv])
def test_wrappers_go_by_the_episodes_that_a_users_step_ends(base):
    cls, options = type("Lives", (LosesALife, base), {}), {"num_workers": 0, "autoreset_mode": "SameStep"}
    env_fns = counters(1, [4])
    inner = cls(env_fns, **options) if base is AsyncVectorEnv else cls(AsyncVectorEnv(env_fns, **options))
    envs = wrappers.RecordEpisodeStatistics(wrappers.Wrapper(inner))
    envs.reset()
    seen = [(envs.step([2]), flags(envs), envs.prev_dones.tolist())[1:] for _ in range(4)]
    assert seen == [(([False], [True]), [False]), (([True], [True]), [True])] * 2
    assert list(envs.return_queue) == [2, 2]


def test_a_step_in_which_a_user_resets_what_has_ended_is_still_a_transition():
    class Resetting(VectorWrapper):
        def step(self, actions):
            _, rewards, terminations, truncations, infos = self.env.step(actions)
            return self.env.reset()[0], rewards, terminations, truncations, infos

    envs = AsyncVectorEnv(counters(1, [1]), num_workers=0, autoreset_mode="Disabled")
    envs = wrappers.RecordEpisodeStatistics(Resetting(envs))
    envs.reset()
    assert [(envs.step([2]), flags(envs))[1] for _ in range(2)] == [([True], [True])] * 2
    assert list(envs.return_queue) == [1, 1]


def test_an_autoreset_whose_row_was_an_error_is_missed_and_not_repeated():
    inner = AsyncVectorEnv(counters(1, [2]), num_workers=0)
    envs = wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(inner), 2)
    envs.reset()
    envs.step([2]), envs.step([2])
    (observation,) = inner.apply(lambda env: vars(env).pop("_observation"))
    inner.set_attr("_observation", [np.zeros(9)])
    with pytest.raises(EncodeError, match="shape"):
        envs.step([2])
    inner.set_attr("_observation", [observation])
    with pytest.raises(ResetNeeded, match="has missed a result"):
        envs.step([2])
    assert inner.step([2])[0][0, 1:3].tolist() == [2, 1]
    assert (inner.is_first.tolist(), inner.is_transition.tolist()) == ([False], [True])


def test_a_partial_reset_after_an_error_describes_the_rows_that_it_shows(envs):
    envs.call_each("arm", [("reset", fail)], env_ids=[0])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.reset()
    assert envs.reset(options={"reset_mask": np.array([True, False])})[0][:, 2].tolist() == [0, 0]
    assert flags(envs) == ([True, True], [False, False])


def test_wrappers_follow_a_vector_environment_that_is_put_in_place_of_theirs(envs):
    inner = wrappers.Wrapper(envs)
    outer = wrappers.RecordEpisodeStatistics(inner)
    inner.env = AsyncVectorEnv(counters(2, [2, 2]), num_workers=0)
    outer.reset()
    for _ in range(5):
        outer.step([2, 2])
    assert list(outer.return_queue) == [2] * 4


def test_flags_by_agent_pass_through_a_wrapper_that_needs_none():
    class ByAgent(VectorWrapper):
        def step(self, actions):
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            return observations, rewards, {"a": terminations}, {"a": truncations}, infos

    envs = wrappers.ClipReward(ByAgent(SyncVectorEnv(counters(1))), 0, 1)
    envs.reset()
    assert envs.step([8])[1].tolist() == [1]
