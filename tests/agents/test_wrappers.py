"""Wrappers straight over a ParallelVectorEnv, with the same ones over AgentsAsEnvs as the oracle."""

import json
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec import wrappers
from spacecodec.pettingzoo import AgentsAsEnvs
from spacecodec.replay import RecordTransitions, ReplayBuffer
from tests.agents.envs import BOX, Colony, Staggered, in_process
from tests.helpers import assert_same

AGENTS = Colony().possible_agents


def by_row(batches):
    return np.stack([batches[agent] for agent in AGENTS], 1).reshape(-1, *batches[AGENTS[0]].shape[1:])


def steps_of_both(wrap, mode):
    """Each result by agent, and by row."""
    envs = wrap(in_process([Colony] * 2, autoreset_mode=mode))
    rows = wrap(AgentsAsEnvs(in_process([Colony] * 2, autoreset_mode=mode)))
    envs.reset(seed=1), rows.reset(seed=1), envs.action_space.seed(0)
    for _ in range(60):
        actions = envs.action_space.sample()
        yield (result := envs.step(actions)), rows.step(by_row(actions)), envs
        if mode is AutoresetMode.DISABLED and (done := result[4]["done"]).any():
            envs.reset(options={"reset_mask": done}), rows.reset(options={"reset_mask": done.repeat(3)})


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_recorded_for_each_agent(mode):
    ended = []
    for (*_, infos), (*_, rows), envs in steps_of_both(wrappers.RecordEpisodeStatistics, mode):  # noqa: B007
        assert ("episode" in infos) == ("episode" in rows) == infos["done"].any()
        if "episode" in infos:
            assert_same(infos["_episode"], infos["done"])
            assert_same([by_row(infos["episode"][key]) for key in "rl"], [rows["episode"][key] for key in "rl"])
            ended += [{a: infos["episode"]["r"][a][row] for a in AGENTS} for row in np.flatnonzero(infos["done"])]
    assert list(envs.return_queue) == ended
    assert envs.episode_count == len(ended) > 9


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_agent_has_a_stack_of_its_own_frames(mode):
    for ours, rows, _ in steps_of_both(partial(wrappers.FrameStackObservation, stack_size=3), mode):
        assert_same(by_row(ours[0]), rows[0])
        for row in np.flatnonzero(ours[4].get("_final_obs", [])):
            assert_same([ours[4]["final_obs"][row][a] for a in AGENTS], list(rows[4]["final_obs"][3 * row :][:3]))


class Unlike(Staggered):
    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,)) if agent == "a" else spaces.Dict(word=spaces.Text(2))

    def _observe(self, agents):
        return {agent: np.float32([self.time]) if agent == "a" else {"word": str(self.time)} for agent in agents}

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: {"a": 1.0, "b": 100.0}[agent] for agent in rewards}, *rest


def test_agents_may_differ_in_their_spaces_and_in_the_scale_of_their_rewards():
    def build():
        envs = wrappers.RecordEpisodeStatistics(in_process([Unlike]))
        return wrappers.FrameStackObservation(wrappers.NormalizeReward(envs, gamma=0.5), 2)

    envs, oracles = build(), {"a": RunningMeanStd(), "b": RunningMeanStd()}
    envs.reset()
    for returns in ({"a": 1, "b": 100}, {"a": 1.5}, {"a": 1.75}):
        observations, rewards, *_, infos = envs.step(envs.action_space.sample())
        for agent, total in returns.items():
            oracles[agent].update(np.array([total], float))
        assert rewards["a"] == pytest.approx(1 / np.sqrt(oracles["a"].var + 1e-8))
    assert (observations["a"].tolist(), observations["b"]["word"]) == ([[[2], [3]]], (("0",), ("1",)))
    assert {agent: own[0] for agent, own in infos["episode"]["r"].items()} == {"a": 3, "b": 100, "c": 0}
    (loaded := build()).load_state_dict(json.loads(json.dumps(envs.state_dict())))
    assert loaded.get_wrapper_attr("return_rms")["b"].var == pytest.approx(oracles["b"].var)
    assert loaded.env.normalize({"a": 1.0}) == pytest.approx({"a": rewards["a"][0]})


@pytest.mark.parametrize(
    "wrap",
    [
        partial(wrappers.ClipReward, max_reward=5),
        partial(wrappers.TransformReward, func=lambda r: r.clip(0, 5)),
        partial(wrappers.TransformReward, func=lambda r: np.where(r == 1, 1.0, 5.0 * (r != 0))),
    ],
)
def test_rewards_are_changed_for_each_agent(wrap):
    envs = wrap(in_process([Unlike]))
    envs.reset()
    assert_same(envs.step(envs.action_space.sample())[1], {"a": np.ones(1), "b": np.full(1, 5.0), "c": np.zeros(1)})


def test_replay_still_needs_a_row_for_each_agent():
    with pytest.raises(TypeError, match="Put spacecodec.pettingzoo.AgentsAsEnvs beneath"):
        RecordTransitions(in_process([Colony]), ReplayBuffer(BOX, spaces.Discrete(5), 9))


def test_the_state_has_spaces_only_if_it_is_asked_for():
    envs = in_process([Colony] * 2, state=True)
    for layer in (envs, wrappers.Wrapper(envs), AgentsAsEnvs(envs)):
        assert layer.single_state_space == Colony.state_space
        assert layer.reset()[1]["state"] in layer.state_space
    with pytest.raises(AttributeError, match="with `state=True`"):
        _ = wrappers.Wrapper(in_process([Colony])).state_space


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        (wrappers.NormalizeReward, wrappers.NormalizeObservation),
        (partial(wrappers.TransformObservation, func=dict), wrappers.Wrapper),
    ],
)
def test_a_checkpoint_is_refused_if_the_policy_would_see_otherwise_beneath_the_rows(saved, own):
    state = wrappers.Wrapper(AgentsAsEnvs(saved(in_process([Colony])))).state_dict()
    wrappers.Wrapper(AgentsAsEnvs(wrappers.ClipReward(saved(in_process([Colony])), 0, 1))).load_state_dict(state)
    with pytest.raises(ValueError, match="wrappers that change observations"):
        wrappers.Wrapper(AgentsAsEnvs(own(in_process([Colony])))).load_state_dict(state)


@pytest.mark.parametrize("keys", [["state"], ["queen", "state"]])
def test_the_state_is_normalised_if_the_keys_name_it(keys):
    bare, twin = (in_process([Colony] * 2, state=True, autoreset_mode="SameStep") for _ in range(2))
    envs, oracle = wrappers.NormalizeObservation(bare, keys=keys), RunningMeanStd(shape=(2,))
    envs.reset(seed=0), oracle.update(twin.reset(seed=0)[1]["state"])
    mask = {"reset_mask": np.array([True, False])}
    envs.reset(options=mask), oracle.update(twin.reset(options=mask)[1]["state"][:1])
    for _ in range(8):
        actions = envs.action_space.sample()
        ours, raw = envs.step(actions)[4], twin.step(actions)[4]
        oracle.update(raw["state"])
        for own, plain in [(ours, raw), (ours.get("final_info", ours), raw.get("final_info", raw))]:
            assert own["state"] in envs.state_space
            assert np.allclose(own["state"], (plain["state"] - oracle.mean) / np.sqrt(oracle.var + 1e-8), atol=1e-5)
    assert_same(envs.normalize({"state": raw["state"]}), {"state": ours["state"]})
    assert list(envs.obs_rms) == keys
    assert wrappers.NormalizeObservation(bare).reset()[1]["state"].dtype == np.int64
