import io
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import evaluation, wrappers
from spacecodec.evaluation import evaluate
from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.replay import RecordTransitions, ReplayBuffer
from spacecodec.vector import AsyncVectorEnv, ConcatVectorEnv
from tests.agents.envs import Colony
from tests.envs import Counter, Gate, Objectives, Wanderer, counters, fail
from tests.helpers import assert_same, times
from tests.shards.envs import synced
from tests.systems import QUICK, kill_self
from tests.vector.conftest import make  # noqa: F401
from tests.wrappers.plays import in_process, modes, ppo_stack

SPACE = spaces.Dict(x=spaces.Box(-1, 1, (2,)), word=spaces.Text(3))


class Steered(Wanderer):
    """Its reward depends on the action."""

    def __init__(self):
        super().__init__(SPACE, spaces.Box(-9, 9, (1,)))

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"opening": True}

    def step(self, action):
        self.actions.append(action)
        observation, reward, *flags, _ = super().step(action)
        return observation, reward + float(action[0]), *flags, {"last": float(action[0])}


class Remembering:
    """Acts on the sum of all that a row has seen in its episode."""

    total = 0

    def __call__(self, observations, is_first):
        seen = observations["x"][:, :1] + np.float32([[len(word)] for word in observations["word"]])
        self.total = np.where(is_first[:, None], 0, self.total) + seen
        return self.total.astype(np.float64).clip(-9, 9)


def plain_loop(seed):
    env, policy, total, length, is_over = Steered(), Remembering(), 0.0, 0, False
    observation, _ = env.reset(seed=seed)
    while not is_over:
        (action,) = policy({"x": observation["x"][None], "word": [observation["word"]]}, np.array([length == 0]))
        observation, reward, terminated, truncated, info = env.step(action)
        total, length, is_over = total + reward, length + 1, terminated or truncated
    return total, length, info


def expected(episodes, seed):
    returns, lengths, infos = ([plain_loop(seed + i)[part] for i in range(episodes)] for part in range(3))
    return np.array(returns, np.float64), np.array(lengths, np.int64), infos


def scaled(envs):
    return wrappers.TransformReward(wrappers.NormalizeReward(wrappers.ClipReward(envs, 0, 1)), np.negative)


STACKS = {
    "bare": in_process,
    "threads": partial(AsyncVectorEnv, threads=True, num_workers=2),
    "reward wrappers": lambda *a, **k: scaled(in_process(*a, **k)),
    "Gymnasium's wrapper": lambda *a, **k: gymnasium.wrappers.vector.ClipReward(in_process(*a, **k), 0, 1),
    "Gymnasium's class": lambda *a, **k: scaled(SyncVectorEnv(*a, **k)),
    "shards": lambda fns, **k: ConcatVectorEnv(synced(fns, [len(fns)], **k) * 2, num_workers=0),
}


@pytest.mark.parametrize("stack", STACKS)
@settings(max_examples=times(60))
@given(modes, st.integers(1, 5), st.integers(0, 9), st.integers(0, 99))
def test_it_gives_what_a_plain_loop_over_one_environment_does(stack, mode, num_envs, episodes, seed):
    envs = STACKS[stack]([Steered] * num_envs, autoreset_mode=mode)
    assert_same(tuple(evaluate(envs, Remembering(), episodes, seed=seed)), expected(episodes, seed))
    envs.close()


def test_it_plays_just_those_episodes_in_workers(make):  # noqa: F811
    envs = make([Steered] * 3)
    played = evaluate(envs, Remembering(), 7, seed=4)
    assert_same(tuple(played), expected(7, 4))
    assert sum(map(len, envs.get_attr("actions"))) == played.lengths.sum()


def test_the_others_play_on_during_a_slow_reset(tmp_path):
    gate, calls = Gate(tmp_path), []

    def policy(observations):
        calls.append(observations[1, 2])
        if len(calls) == 1:
            envs.apply(Counter.arm, "reset", gate, env_ids=[0])
        if calls[-1] == 8:
            gate.open()
        return np.full(2, 2)

    with AsyncVectorEnv(counters(2, [1, 9]), threads=True) as envs:
        assert evaluate(envs, policy, 3).returns.tolist() == [1, 9, 1]


@pytest.mark.filterwarnings("ignore:The worker of")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [wrappers.Wrapper, gymnasium.vector.VectorWrapper])
def test_an_episode_that_a_restart_cuts_short_is_played_again(mode, wrap):
    with AsyncVectorEnv(counters(2, [3, 3]), context=QUICK, max_restarts=1, autoreset_mode=mode) as envs:
        envs.apply(Counter.arm, "step", kill_self, env_ids=[1])
        assert evaluate(wrap(envs), lambda _: [2, 2], 4).returns.tolist() == [3] * 4


@pytest.mark.parametrize("culprit", [None, "policy", "environment"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_stack_learns_nothing_and_is_left_as_it_was(mode, culprit):
    bare = in_process([Steered] * 3, autoreset_mode=mode)
    replay = ReplayBuffer(SPACE, bare.single_action_space, 99, 3)
    with ppo_stack(RecordTransitions(bare, replay)) as envs:
        envs.reset(seed=0)
        envs.step(np.ones((3, 1)))
        queue, statistics, state = (
            envs.get_wrapper_attr("return_queue"),
            envs.get_wrapper_attr("obs_rms"),
            envs.state_dict(),
        )
        before, calls = (list(queue), len(replay)), []

        def policy(observations):
            calls.append(envs.get_wrapper_attr("obs_rms")["x"].count == statistics["x"].count)
            if len(calls) == 5 and culprit:
                fail() if culprit == "policy" else bare.apply(setattr, "step", lambda _: fail(), env_ids=[0])
            return np.ones((3, 1))

        if culprit:
            with pytest.raises(KeyError, match="the simulator broke"):
                evaluate(envs, policy, 9)
            bare.apply(lambda env: vars(env).pop("step", None))
        played = evaluate(envs, policy, 9)
        assert [info["episode"]["r"] for info in played.infos] == played.returns.tolist()
        assert all(calls)
        assert (list(queue), len(replay), envs.state_dict()) == (*before, state)
        assert envs.get_wrapper_attr("return_queue") is queue
        assert envs.get_wrapper_attr("obs_rms") is statistics
        envs.reset()
        envs.step(np.ones((3, 1)))
        assert len(replay) == before[1] + 3
        assert statistics["x"].count == pytest.approx(12, abs=3)


def test_rewards_may_be_vectors():
    with in_process([partial(Objectives, 7, 2)] * 2) as envs:
        assert evaluate(envs, lambda _: [2, 2], 3).returns.tolist() == [[2, 14]] * 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("by_rows", [False, True])
def test_the_returns_of_a_game_are_by_agent(mode, by_rows):
    def play(seed):
        env = Colony()
        env.reset(seed=seed)
        totals = dict.fromkeys(env.possible_agents, 0.0)
        while env.agents:
            totals.update({a: totals[a] + r for a, r in env.step(dict.fromkeys(env.agents, 1))[1].items()})
        return totals, env.time

    envs = wrappers.ClipReward(ParallelVectorEnv([Colony] * 2, num_workers=0, autoreset_mode=mode), 0, 0.1)
    actions = np.ones(6, int) if by_rows else dict.fromkeys(envs.unwrapped.possible_agents, np.ones(2, int))
    played = evaluate(AgentsAsEnvs(envs) if by_rows else envs, lambda _: actions, 5, seed=3)
    totals, lengths = zip(*map(play, range(3, 8)), strict=True)
    assert_same(played.returns, {agent: np.array([own[agent] for own in totals]) for agent in totals[0]})
    assert played.lengths.tolist() == list(lengths)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_long_evaluation_on_a_terminal_shows_its_progress(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", output := type("Output", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    with in_process(counters(1, [2])) as envs:
        evaluate(envs, lambda _: [0], 1)
        assert output.getvalue() == ""
        monkeypatch.setattr(evaluation, "QUIET_SECONDS", -1)
        evaluate(envs, lambda _: [0], 2)
    assert output.getvalue() == "\r0 of 2 episodes played\r2 of 2 episodes played\n" * is_terminal


def test_a_stuck_reset_does_not_hold_back_the_policys_error(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "QUIET_SECONDS", 0.05)
    gate = Gate(tmp_path)

    def policy(_):
        if len(envs.pending_ids):
            raise KeyError("lost")
        envs.apply(Counter.arm, "reset", gate, env_ids=[0])
        return np.full(2, 2)

    with AsyncVectorEnv(counters(2, [1, 9]), threads=True) as envs:
        with pytest.raises(KeyError, match="lost"):
            evaluate(envs, policy, 3)
        gate.open()
        envs.reset()


def test_small_integers_do_not_overflow():
    with in_process(counters(1, [1])) as envs:
        assert len(evaluate(envs, lambda _: [0], np.uint8(9), seed=np.uint8(250)).returns) == 9


def test_a_mistake_is_named():
    with in_process(counters(2, [2, 2])) as envs, pytest.raises(ValueError, match="The policy must return an action"):
        evaluate(envs, lambda _: None, 1)
    with in_process(counters(1, [2])) as envs:
        with pytest.raises(ValueError, match="`episodes` must be an integer"):
            evaluate(envs, print, 2.5)
        with pytest.raises(TypeError, match="needs a vector environment"):
            evaluate(Counter(), print, 1)
        with pytest.raises(AttributeError, match="No layer of .* has the attribute 'label'"):
            wrappers.Wrapper(envs).get_wrapper_attr("label")
        envs.send_reset()
        with pytest.raises(AlreadyPendingCallError, match="`recv` what is pending"):
            evaluate(envs, print, 1)
        envs.recv()
