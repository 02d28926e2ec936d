from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import vector as originals
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import EncodeError, take, wrappers
from spacecodec.pettingzoo import AgentsAsEnvs
from spacecodec.vector import make_vec
from tests.agents.envs import BOX, Colony, in_process
from tests.agents.test_parallel_env import Stateful, real
from tests.envs import fail, nested_space, ragged_space
from tests.helpers import assert_same, is_gone, times, wait_until
from tests.strategies import seeds
from tests.wrappers.plays import needs_current_gymnasium

AGENTS = Colony().possible_agents


@settings(max_examples=times(20))
@given(
    st.sampled_from([BOX, nested_space(), ragged_space()]), st.sampled_from([Colony, Stateful]), st.booleans(), seeds
)
def test_each_row_is_an_agent_and_ends_with_its_own_last_flags(space, cls, is_same_step, seed):
    options = {"state": True, "autoreset_mode": "SameStep" if is_same_step else "NextStep"}
    by_agent, envs = (
        in_process([partial(cls, space)] * 2, **options),
        AgentsAsEnvs(in_process([partial(cls, space)] * 2, **options)),
    )
    by_agent.reset(seed=seed), envs.reset(seed=seed), envs.action_space.seed(seed)
    last_flags, last_seen = {}, {}
    for _ in range(20):
        actions = envs.action_space.sample()
        observations, rewards, terminations, truncations, infos = envs.step(actions)
        theirs = by_agent.step({agent: actions[number::3] for number, agent in enumerate(AGENTS)})
        for row in range(6):
            env, agent, source = row // 3, AGENTS[row % 3], theirs[4]
            seen = take(space, theirs[0][agent], env)
            if source["present"][agent][env]:
                last_seen[row] = seen
            if source["done"][env] and not is_same_step:
                seen = last_seen.pop(row, seen)
            assert_same(take(space, observations, row), seen)
            assert rewards[row] == theirs[1][agent][env]
            has_final = is_same_step and source["done"][env]
            if (source["final_info"] if has_final else source)["present"][agent][env]:
                last_flags[row] = theirs[2][agent][env], theirs[3][agent][env]
            expected = last_flags.pop(row, (True, False)) if source["done"][env] else (False, False)
            assert (terminations[row], truncations[row]) == expected
            assert infos["acting"][row] == source["acting"][agent][env]
            assert_row_of(infos, source, row)
            assert infos.get("_final_obs", [False] * 6)[row] == has_final
            if has_final:
                assert_same(infos["final_obs"][row], source["final_obs"][env][agent])
                assert_row_of(infos["final_info"], source["final_info"], row)


def assert_row_of(infos, source, row):
    env, agent = row // 3, AGENTS[row % 3]
    assert infos["present"][row] == source["present"][agent][env] == infos["_action_mask"][row]
    assert_same([infos[key][row] for key in ("state", "weather")], [source[key][env] for key in ("state", "weather")])
    if infos["present"][row]:
        assert_same(infos["action_mask"][row], source[agent]["action_mask"][env])


def test_an_environment_takes_its_first_rows_seed_and_options():
    envs = AgentsAsEnvs(in_process([Colony] * 2))
    envs.reset(seed=np.arange(10, 16), options=[{"row": row} for row in range(6)])
    assert envs.get_attr("last_seed") == (10, 10, 10, 13, 13, 13)
    assert envs.get_attr("last_options", env_ids=[4, 0]) == ({"row": 3}, {"row": 0})
    envs.reset(seed=20, options={"reset_mask": np.arange(6) > 2})
    assert envs.call("last_seed") == (10, 10, 10, 21, 21, 21)


def test_the_calls_beyond_lock_step_take_and_give_rows(make_both):
    with AgentsAsEnvs(make_both([Colony] * 3)) as envs:
        envs.send_reset(seed=0)
        assert envs.recv().env_ids.tolist() == list(range(9))
        envs.send(np.arange(6) % 5, [6, 7, 8, 0, 1, 2])
        assert envs.pending_ids.tolist() == [0, 1, 2, 6, 7, 8]
        envs.set_attr("note", ["a", "a"], env_ids=[3, 5])
        assert envs.apply(lambda env: env.note, env_ids=[4]) == ("a",)
        assert envs.call_each("action_space", [("queen",)] * 2, env_ids=[3, 4]) == (spaces.Discrete(5),) * 2
        steps = envs.recv(env_ids=[0, 1, 2])
        assert (steps.env_ids.tolist(), steps.rewards[0]) == ([0, 1, 2], 3.5)
        assert (envs.recv(3).env_ids.tolist(), envs.ready_ids.tolist()) == ([6, 7, 8], [])
        assert np.isnan(envs.step_seconds).tolist() == [False] * 3 + [True] * 3 + [False] * 3
        assert envs.render() == ("time 1",) * 3 + ("time 0",) * 3 + ("time 1",) * 3
        envs.reset_async()
        envs.reset_wait()
        envs.step_async([0] * 9)
        assert envs.step_wait()[1][::3].tolist() == [0.5] * 3
    assert envs.closed


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda envs: envs.step([0] * 5), EncodeError, "6 actions, got 5"),
        (lambda envs: envs.step({"queen": [0] * 2}), EncodeError, "one action for each agent"),
        (lambda envs: envs.send([0, 0], [0, 1]), ValueError, "rows must all be there"),
        (lambda envs: envs.reset(options={"reset_mask": np.arange(6) > 3}), ValueError, "rows must all be there"),
        (lambda envs: envs.reset(seed=[1, 2]), ValueError, "each of the 6"),
        (lambda envs: envs.recv(2), ValueError, "multiple of the 3 agents"),
        (lambda envs: envs.set_attr("note", list(range(6))), ValueError, "both 0 and 1"),
    ],
)
def test_what_would_part_an_environments_rows_is_refused(call, error, message):
    envs = AgentsAsEnvs(in_process([Colony] * 2))
    envs.reset()
    with pytest.raises(error, match=message):
        call(envs)


@pytest.mark.needs("games")
def test_agents_with_different_spaces_and_other_environments_are_refused():
    with pytest.raises(ValueError, match="same observation space.*'speaker_0' has.*'listener_0' has"):
        AgentsAsEnvs(in_process([partial(real, "mpe2.simple_speaker_listener")]))
    with pytest.raises(TypeError, match="may change the flags"):
        AgentsAsEnvs(VectorWrapper(in_process([Colony])))
    with pytest.raises(TypeError, match="needs a ParallelVectorEnv"):
        AgentsAsEnvs(make_vec("CartPole-v1", vector_kwargs={"num_workers": 0}))


def with_infos(names="ab", /, **infos):
    class Informed(Colony):
        def reset(self, seed=None, options=None):
            return super().reset()[0], infos

    return AgentsAsEnvs(in_process([partial(Informed, names=names)])).reset()[1]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (1, 0.5, np.array([1, 0.5])),
        (2**60 + 1, 0.5, [np.int64(2**60 + 1), np.float64(0.5)]),
        ("text", 1, ["text", np.int64(1)]),
        (np.ones(1), np.ones(2), [np.ones(1), np.ones(2)]),
        ({"x": 1}, 2, [{"x": np.int64(1)}, np.int64(2)]),
        (np.array(["a"]), np.array(["long"]), np.array([["a"], ["long"]])),
    ],
)
def test_no_info_is_lost_where_agents_disagree(a, b, expected):
    batch = with_infos(a={"score": a}, b={"score": b})["score"]
    assert_same(list(batch) if batch.dtype == object else batch, expected)


def test_nested_infos_have_a_row_for_each_agent():
    infos = with_infos(a={"own": {"x": 1}}, b={"own": {"x": 2, "y": 0.5}}, shared={"z": 3})
    both, second = np.array([True, True]), np.array([False, True])
    assert_same(infos["own"], {"x": np.array([1, 2]), "_x": both, "y": np.array([0, 0.5]), "_y": second})
    assert_same(infos["shared"], {"z": np.array([3, 3]), "_z": both})


def test_an_agent_without_an_info_on_which_the_others_disagree_has_none():
    infos = with_infos("abc", a={"score": "text"}, c={"score": 1})
    assert (infos["score"].tolist(), infos["_score"].tolist()) == (["text", None, 1], [True, False, True])


def test_an_info_that_is_both_an_agents_and_the_environments_is_an_error():
    with pytest.raises(ValueError, match="'score' is both"):
        with_infos(a={"score": 1}, score=2)


def test_an_agents_info_may_be_none_but_nothing_else_that_is_no_dict():
    assert with_infos(a=None, b={"score": 1})["_score"].tolist() == [False, True]
    with pytest.raises(ValueError, match="agent 'a' must be a dict"):
        with_infos(a=5)


def test_an_absent_agents_row_has_a_one_hot_form():
    envs = wrappers.FlattenObservation(AgentsAsEnvs(in_process([partial(Colony, spaces.Discrete(3, start=1))])))
    assert envs.reset(seed=0)[0][2].tolist() == [1, 0, 0]


@needs_current_gymnasium
def test_our_wrappers_and_gymnasiums_give_the_same_on_it_while_no_agent_is_absent():
    def stack(module):
        envs = module.RecordEpisodeStatistics(AgentsAsEnvs(in_process([partial(Colony, names="a")] * 6)))
        return originals.DictInfoToList(module.NormalizeReward(module.NormalizeObservation(envs)))

    ours, theirs = stack(wrappers), stack(originals)
    ours.reset(seed=0), theirs.reset(seed=0)
    for _ in range(30):
        results = [envs.step(np.arange(6) % 5) for envs in (ours, theirs)]
        for own, original in list(zip(*results, strict=True))[:4]:
            np.testing.assert_allclose(own, original, 1e-4, 1e-4)
    assert list(ours.env.env.env.return_queue) == list(theirs.env.env.env.return_queue) != []


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_frame_stack_on_it_follows_restarts_and_failed_steps(make, mode):
    inner = make([partial(Colony, names="a", length=2)] * 2, autoreset_mode=mode, max_restarts=1)
    envs = wrappers.FrameStackObservation(AgentsAsEnvs(inner), 2)
    before = envs.reset(seed=0)[0]
    inner.processes[1].kill()
    wait_until(partial(is_gone, inner.processes[1].pid))
    observations, _, _, truncations, infos = envs.step([0, 0])
    assert truncations[1]
    assert_same(infos["final_obs"][1] if mode is AutoresetMode.SAME_STEP else observations[1], before[1])
    envs.reset(seed=0)
    envs.set_attr("trap", [fail], env_ids=[1])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([0, 0])
    unseen = inner.observations["a"][0]
    observations, *_, infos = envs.step([0, 0])
    assert_same((infos["final_obs"][0] if mode is AutoresetMode.SAME_STEP else observations[0])[0], unseen)


@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_restart_between_two_episodes_truncates_every_row_and_is_no_episode(make):
    inner = make([partial(Colony, names="ab", length=1)], max_restarts=1)
    envs = wrappers.RecordEpisodeStatistics(AgentsAsEnvs(inner))
    envs.reset(seed=0)
    assert envs.step([1, 1])[4]["_episode"].all()
    inner.processes[0].kill()
    wait_until(partial(is_gone, inner.processes[0].pid))
    _, rewards, terminations, truncations, infos = envs.step([1, 1])
    assert (rewards.tolist(), terminations.tolist(), truncations.tolist()) == ([0, 0], [False] * 2, [True] * 2)
    assert infos["restarted"].all()
    assert not infos["_episode"].any()
