from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from spacecodec import wrappers
from spacecodec.pettingzoo import AgentsAsEnvs
from spacecodec.sb3 import SubprocVecEnv, as_vec_env
from spacecodec.vector import AsyncVectorEnv
from tests.agents.envs import Colony, Staggered, in_process
from tests.envs import Counter, Sampler, Scripted, counters, nested_space
from tests.helpers import ROOT, assert_same, run_python
from tests.systems import kill_self

SAME_STEP = {"autoreset_mode": AutoresetMode.SAME_STEP}
CLASSES = {
    "ours": AsyncVectorEnv,
    "ours without copies": partial(AsyncVectorEnv, copy=False),
    "ours under Gymnasium's wrapper": lambda *a, **k: gymnasium.vector.VectorWrapper(AsyncVectorEnv(*a, **k)),
    "sync": SyncVectorEnv,
    "async": gymnasium.vector.AsyncVectorEnv,
}


class Fresh(gymnasium.Wrapper):
    """Gymnasium's classes and DummyVecEnv keep the very objects, which a Counter reuses."""

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        return observation.copy(), *outcome, dict(info)

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return observation.copy(), dict(info)


def fresh(env_fn):
    return lambda: Fresh(env_fn())


@pytest.fixture(params=CLASSES)
def adapted(request):
    with closing(as_vec_env(CLASSES[request.param](list(map(fresh, counters(3, [2, 3, 4]))), **SAME_STEP))) as envs:
        yield envs


def test_results_are_dummy_vec_envs(adapted):
    rollouts = []
    for envs in (adapted, DummyVecEnv(list(map(fresh, counters(3, [2, 3, 4]))))):
        envs.seed(7)
        envs.set_options({"level": 1})
        rollout = [envs.reset(), envs.get_attr("last_seed"), envs.get_attr("last_options")]
        for step in range(9):
            *batches, infos = envs.step(np.full(3, step))
            rollout += [*batches, [{key: np.asarray(info[key]).tolist() for key in sorted(info)} for info in infos]]
            rollout.append(list(envs.reset_infos))
        rollouts.append(rollout)
    assert_same(*rollouts)


def test_calls_reach_the_environments(adapted):
    adapted.set_attr("note", [1, 2])
    assert adapted.get_attr("note", [-1, 0, 0]) == [[1, 2]] * 3
    assert adapted.env_method("echo", 5, a=6)[2] == (2, (5,), {"a": 6})
    assert (adapted.has_attr("echo"), adapted.has_attr("honey")) == (True, False)
    assert (adapted.render_mode, adapted.render().shape) == ("rgb_array", (8, 8, 3))
    assert adapted.env_is_wrapped(Monitor, 0) == [False]
    assert adapted.env_is_wrapped(Fresh) == [True] * 3
    if type(adapted.vector_env) is gymnasium.vector.AsyncVectorEnv:
        with pytest.raises(NotImplementedError, match=r"cannot make a call in the environments \[1\]"):
            adapted.env_method("echo", indices=1)
    else:
        adapted.set_attr("note", "own", indices=1)
        assert adapted.get_attr("note") == [[1, 2], "own", [1, 2]]


def test_options_for_each_environment_are_passed_on_or_refused():
    ours, theirs = (as_vec_env(cls(counters(2), **SAME_STEP)) for cls in (AsyncVectorEnv, SyncVectorEnv))
    for envs in (ours, theirs):
        envs.set_options([{"level": 1}, {}])
    ours.reset()
    assert ours.get_attr("last_options") == [{"level": 1}, None]
    with pytest.raises(ValueError, match="one dict of options"):
        theirs.reset()
    theirs.set_options([{"level": 2}, {"level": 2}])
    theirs.reset()
    assert theirs.get_attr("last_options") == [{"level": 2}] * 2


class Curriculum(gymnasium.Wrapper):
    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return observation, {"level": 2} if info["episode_number"] > 1 else {}


def test_what_a_wrapper_says_of_an_episodes_end_is_in_its_last_info_and_a_resets_keys_are_not():
    class Scored(wrappers.Wrapper):
        def infos(self, infos):
            return {**infos, "score": 7} if "final_obs" in infos else infos

    envs = as_vec_env(
        wrappers.RecordEpisodeStatistics(AsyncVectorEnv([lambda: Curriculum(Counter(0, 1))], **SAME_STEP))
    )
    envs.reset()
    (info,) = envs.step([4])[3]
    assert (info["episode"]["r"], type(info["steps"]), "level" in info, envs.reset_infos) == (
        2,
        int,
        False,
        [{"level": 2}],
    )
    envs = as_vec_env(Scored(AsyncVectorEnv(counters(1, [1]), **SAME_STEP)))
    envs.reset()
    assert (envs.step([4])[3][0]["score"], envs.reset_infos) == (7, [{"episode_number": 2}])


def test_episodes_that_are_recorded_twice_are_an_error():
    envs = as_vec_env(wrappers.RecordEpisodeStatistics(AsyncVectorEnv([lambda: Monitor(Counter(0, 1))], **SAME_STEP)))
    envs.reset()
    with pytest.raises(ValueError, match="already have the key 'episode'"):
        envs.step([0])


def test_nested_actions_come_as_a_list():
    envs = as_vec_env(AsyncVectorEnv([partial(Sampler, spaces.Discrete(2), nested_space())] * 2, **SAME_STEP))
    envs.reset()
    actions = [envs.action_space.sample() for _ in range(2)]
    envs.step(actions)
    assert_same(envs.get_attr("actions")[1][0]["items"], actions[1]["items"])


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
def test_the_other_modes_are_refused_with_the_reason(mode):
    with pytest.raises(ValueError, match='first observation.*autoreset_mode="SameStep"'):
        as_vec_env(SyncVectorEnv(counters(1), autoreset_mode=mode))


def test_ppo_learns_the_weights_that_it_does_on_dummy_vec_env_and_sees_our_episodes():
    torch.set_num_threads(1)
    env_fns = [partial(gymnasium.make, "CartPole-v1")] * 4
    recorded = wrappers.RecordEpisodeStatistics(AsyncVectorEnv(env_fns, copy=False, **SAME_STEP))
    both = as_vec_env(recorded), DummyVecEnv(env_fns)
    models = [PPO("MlpPolicy", envs, n_steps=64, seed=0).learn(512) for envs in both]
    assert all(map(torch.equal, *[model.policy.parameters() for model in models]))
    assert [episode["r"] for episode in models[0].ep_info_buffer] == list(recorded.return_queue) != []
    scaled = as_vec_env(wrappers.TransformReward(recorded, lambda rewards: rewards / 100))
    returns, lengths = evaluate_policy(models[0], scaled, 4, return_episode_rewards=True)
    assert returns == lengths


def test_ales_own_vector_environment_is_adapted():
    import ale_py

    with closing(as_vec_env(ale_py.AtariVectorEnv("pong", 2, max_num_frames_per_episode=60, **SAME_STEP))) as envs:
        envs.seed(1)
        envs.reset()
        infos = [info for _ in range(16) for info in envs.step(np.zeros(2, int))[3] if info["TimeLimit.truncated"]]
    assert {(info["terminal_observation"].shape, info["lives"]) for info in infos} == {((4, 84, 84), 0)}


def test_agents_are_adapted_with_their_own_infos():
    with pytest.raises(TypeError, match="AgentsAsEnvs first"):
        as_vec_env(in_process([Colony], **SAME_STEP))
    envs = as_vec_env(AgentsAsEnvs(in_process([partial(Colony, length=1)] * 2, **SAME_STEP)))
    envs.seed(10)
    envs.reset()
    assert (envs.get_attr("last_seed"), envs.has_attr("honey")) == ([10] * 3 + [13] * 3, False)
    envs.set_attr("note", 4)
    _, _, dones, infos = envs.step(np.arange(6) % 5)
    assert dones.all()
    assert (infos[3]["did"], infos[3]["present"], envs.reset_infos[3]["weather"], envs.get_attr("note", 0)) == (
        3,
        True,
        0,
        [4],
    )


def test_the_example_of_a_shared_policy_raises_its_return():
    assert "rose" in run_python(ROOT / "examples" / "shared_policy.py").stdout


def test_an_agent_that_is_truncated_early_is_bootstrapped_from_its_last_observation():
    envs = as_vec_env(AgentsAsEnvs(in_process([Staggered], **SAME_STEP)))
    envs.reset()
    infos = [envs.step(np.zeros(3, int)) for _ in range(3)][-1][3]
    assert [(info["terminal_observation"][0], info["TimeLimit.truncated"]) for info in infos[:2]] == [(13, 1), (21, 1)]


def test_vec_normalize_leaves_the_vector_environments_space_alone():
    space = spaces.Dict(image=spaces.Box(0, 255, (40, 40, 3), np.uint8))
    envs = AsyncVectorEnv([partial(Sampler, space)], num_workers=0, **SAME_STEP)
    assert VecNormalize(as_vec_env(envs)).observation_space["image"].dtype == np.float32
    assert envs.single_observation_space == space


def test_an_environments_own_info_that_is_named_like_a_mask_is_kept():
    infos = [{"x": 1, "_x": 0, "deep": {"y": 2, "_y": "own"}}, {"x": 3, "_x": 7, "deep": {"y": 4}}]
    envs = as_vec_env(AsyncVectorEnv([partial(Scripted, info=info) for info in infos], num_workers=0, **SAME_STEP))
    envs.reset()
    assert envs.step(np.zeros(2, int))[3] == [{**info, "TimeLimit.truncated": False} for info in infos]


@pytest.mark.filterwarnings("ignore:The worker of:RuntimeWarning")
@pytest.mark.parametrize("cls", [SubprocVecEnv, lambda *a, **k: as_vec_env(AsyncVectorEnv(*a, **k, **SAME_STEP))])
def test_an_attribute_reaches_the_environment_through_monitor_and_outlasts_a_restart(cls):
    with closing(cls([lambda: Monitor(Counter())], max_restarts=1)) as envs:
        envs.reset()
        envs.set_attr("note", "set")
        envs.env_method("set_wrapper_attr", "label", 7)
        envs.env_method("arm", "step", kill_self)
        assert envs.step(np.zeros(1, int))[0][0, 0] == 7
        assert envs.get_attr("unwrapped")[0].note == "set"


def test_an_evaluation_does_not_wait_for_an_agent_that_never_acts():
    envs = as_vec_env(wrappers.RecordEpisodeStatistics(AgentsAsEnvs(in_process([Staggered], **SAME_STEP))))
    model = PPO("MlpPolicy", envs, n_steps=4, batch_size=12).learn(12)
    assert [episode["l"] for episode in model.ep_info_buffer] == [3, 1]
    assert evaluate_policy(model, envs, 3, return_episode_rewards=True) == ([3, 1, 0], [3, 1, 0])


def test_frames_that_are_joined_along_their_channels_get_a_cnn():
    space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 3), np.uint8), state=spaces.Box(0, 1, (2,)))
    envs = AsyncVectorEnv([partial(Sampler, space)] * 2, num_workers=0, **SAME_STEP)
    model = PPO("MultiInputPolicy", as_vec_env(wrappers.FrameStackObservation(envs, 4, ["image"], -1)), n_steps=32)
    assert model.learn(64).policy.features_extractor.extractors["image"].cnn[0].in_channels == 12


class Picky(Staggered):
    """`a` may only take action 0, and `b` only 1."""

    MASKS = {"a": np.array([True, False]), "b": np.array([False, True]), "c": np.array([True, True])}

    def step(self, actions):
        assert all(self.MASKS[agent][action] for agent, action in actions.items())
        return super().step(actions)


class ByAgent(Picky):
    def action_masks(self):
        return {agent: self.MASKS[agent] for agent in self.agents}


class InOrder(Picky):
    def action_masks(self):
        return np.array(list(self.MASKS.values()))


class InInfos(Picky):
    def reset(self, **arguments):
        return super().reset(**arguments)[0], self._infos()

    def step(self, actions):
        return *super().step(actions)[:4], self._infos()

    def _infos(self):
        return {agent: {"action_mask": self.MASKS[agent]} for agent in self.agents}


class EndToEnd(Picky):
    def action_masks(self):
        return np.concatenate(list(self.MASKS.values()))


class InObservations(Picky):
    def observation_space(self, agent):
        return spaces.Dict(action_mask=spaces.Box(0, 1, (2,)))

    def _observe(self, agents):
        return {agent: {"action_mask": np.float32(self.MASKS[agent])} for agent in agents}


@pytest.mark.parametrize("game", [ByAgent, InOrder, InInfos, EndToEnd, InObservations])
def test_maskable_ppo_gives_each_row_its_own_agents_mask(game):
    games = wrappers.NormalizeObservation(in_process([game] * 2, **SAME_STEP))
    vec_env = as_vec_env(wrappers.FlattenObservation(AgentsAsEnvs(games)))
    MaskablePPO("MlpPolicy", vec_env, n_steps=16, batch_size=48, n_epochs=1).learn(96)
    vec_env.reset()
    np.testing.assert_equal(vec_env.env_method("action_masks", indices=[4, 0]), [Picky.MASKS["b"], Picky.MASKS["a"]])
