"""An absent agent's rows count for nothing, and one that leaves early is bootstrapped from its last observation."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from spacecodec import EncodeError, wrappers
from spacecodec.pettingzoo import AgentsAsEnvs
from tests.agents.envs import Colony, Staggered, in_process
from tests.agents.test_parallel_env import real
from tests.helpers import is_gone, wait_until

modes = pytest.mark.parametrize("mode", AutoresetMode)


def played(envs, steps=3):
    envs.reset(seed=0)
    return [envs.step(envs.action_space.sample()) for _ in range(steps)][-1]


def last_rows(result, mode):
    return np.stack(result[4]["final_obs"]) if AutoresetMode(mode) is AutoresetMode.SAME_STEP else result[0]


@modes
def test_a_row_that_ends_has_its_agents_last_observation(make_both, mode):
    result = played(AgentsAsEnvs(make_both([Staggered], autoreset_mode=mode)))
    assert result[3].tolist() == [True, True, False]
    assert last_rows(result, mode).tolist() == [[13], [21], [0]]


def test_so_has_the_final_observation_by_agent_in_each_episode():
    envs = in_process([Staggered], autoreset_mode="SameStep")
    for steps in (3, 6):
        assert {agent: last.tolist() for agent, last in played(envs, steps)[4]["final_obs"][0].items()} == {
            "a": [13],
            "b": [21],
            "c": [0],
        }


@pytest.mark.filterwarnings("ignore:The worker of:RuntimeWarning")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_outlasts_a_restart(make, mode):
    envs = AgentsAsEnvs(make([Staggered], autoreset_mode=mode, max_restarts=1))
    played(envs, 1)
    envs.set_attr("note", "kept")
    envs.envs.processes[0].kill()
    wait_until(lambda: is_gone(envs.envs.processes[0].pid))
    assert last_rows(envs.step([0] * 3), mode).tolist() == [[11], [21], [0]]
    assert envs.get_attr("note") == ("kept",) * 3


@modes
def test_a_frame_stack_ends_on_its_agents_last_frames(mode):
    result = played(wrappers.FrameStackObservation(AgentsAsEnvs(in_process([Staggered], autoreset_mode=mode)), 2))
    assert last_rows(result, mode)[:2, :, 0].tolist() == [[12, 13], [20, 21]]


@modes
def test_absent_agents_enter_neither_the_statistics_nor_the_lengths(mode):
    recorded = wrappers.RecordEpisodeStatistics(AgentsAsEnvs(in_process([Staggered], autoreset_mode=mode)))
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(recorded))
    infos = played(envs)[4]
    seen = [10, 20, 11, 21, 12, *([10, 20] if mode is AutoresetMode.SAME_STEP else [13])]
    assert (round(envs.env.obs_rms.count), envs.env.obs_rms.mean[0]) == (len(seen), pytest.approx(np.mean(seen), 1e-3))
    assert round(envs.return_rms.count) == 4
    assert infos["_episode"].tolist() == [True, True, False]
    assert (list(recorded.length_queue), list(recorded.return_queue)) == ([3, 1], [3, 1])


def test_nor_do_they_where_results_are_by_agent():
    envs = wrappers.NormalizeObservation(in_process([Staggered]))
    played(envs)
    assert {agent: round(statistic.count) for agent, statistic in envs.obs_rms.items()} == {"a": 4, "b": 2, "c": 0}


def test_an_absent_agents_reward_stays_0():
    rows = wrappers.TransformReward(AgentsAsEnvs(in_process([Staggered])), lambda rewards: rewards + 1)
    assert played(rows, 2)[1].tolist() == [2, 0, 0]
    by_agent = wrappers.TransformReward(in_process([Staggered]), lambda rewards: {a: r + 1 for a, r in rewards.items()})
    assert {agent: reward.tolist() for agent, reward in played(by_agent, 2)[1].items()} == {
        "a": [2],
        "b": [0],
        "c": [0],
    }


def test_statistics_beneath_the_rows_are_saved_and_frozen():
    def stack():
        return wrappers.RecordEpisodeStatistics(AgentsAsEnvs(wrappers.NormalizeObservation(in_process([Staggered]))))

    trained, fresh = stack(), stack()
    played(trained)
    state = trained.state_dict()
    with pytest.warns(UserWarning, match="lacks the statistics beneath AgentsAsEnvs"):
        fresh.load_state_dict({"version": 1, "wrappers": state["wrappers"], "spaces": state["spaces"][:-1]})
    fresh.load_state_dict(state)
    fresh.update_running_mean = False
    played(fresh)
    assert fresh.state_dict() == state
    assert round(state["-1.obs_rms['a'].count"]) == 4


def test_one_action_does_not_pass_for_the_rows():
    class Wide(Staggered):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (6,))

    envs = AgentsAsEnvs(in_process([Wide] * 2))
    envs.reset()
    with pytest.raises(EncodeError, match=r"got one action of shape \(6,\)"):
        envs.step(envs.single_action_space.sample())


@pytest.mark.needs("games")
def test_the_generators_and_seeds_of_a_real_environment_can_be_read():
    envs = in_process([lambda: real("mpe2.simple_spread")] * 2)
    assert min(envs.np_random_seed) >= 0
    envs.reset(seed=5)
    envs.reset()
    assert (envs.np_random_seed, AgentsAsEnvs(envs).np_random_seed) == ((5, 6), (5, 5, 5, 6, 6, 6))
    drawn = tuple(generator.random() for generator in envs.np_random)
    assert drawn == envs.apply(lambda env: env.unwrapped.np_random.random())


def test_an_environment_need_not_have_a_generator(make_both):
    envs = make_both([Colony])
    assert (envs.np_random, envs.np_random_seed) == ((None,), (-1,))
    envs.reset(seed=5)
    assert envs.np_random_seed == (5,)


def test_a_users_wrapper_is_told_of_no_blank_row_but_those_that_end_an_episode():
    class Told(wrappers.Wrapper):
        def on_step(self, steps):
            told.append(steps.env_ids.tolist())

    told = []
    played(Told(AgentsAsEnvs(in_process([Staggered]))))
    assert told == [[0, 1], [0], [0, 1, 2]]
