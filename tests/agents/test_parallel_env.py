import importlib
import pkgutil
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.utils import BaseParallelWrapper

import spacecodec
from spacecodec import EncodeError, wrappers
from spacecodec.pettingzoo import ParallelVectorEnv
from spacecodec.vector import AsyncVectorEnv
from tests import strategies
from tests.agents.envs import BOX, Colony, PlainLoop, in_process, sorted_keys
from tests.envs import POINT_MAPPING, WIDE, PointSpace, Scripted, fail, ragged_space
from tests.helpers import assert_same, game, is_gone, run_python, times, wait_until
from tests.strategies import seeds
from tests.systems import START_METHODS


def assert_equal_results(ours, theirs):
    assert_same(tuple(ours[:-1]), tuple(theirs[:-1]))
    assert_same(sorted_keys(ours[-1]), sorted_keys(theirs[-1]))


def follow_the_loop(envs, steps, seed=3, subsets=False):
    """Returns the infos of the steps."""
    loop, random = PlainLoop(envs.env_fns, envs.autoreset_mode, "state" in envs.reset()[1]), np.random.default_rng(seed)
    assert_equal_results(envs.reset(seed=seed + 1), loop.reset(seed + 1))
    envs.action_space.seed(seed)
    seen = []
    for _ in range(steps):
        actions = envs.action_space.sample()
        if subsets and random.random() < 0.5:
            ids = random.permutation(envs.num_envs)[: random.integers(1, envs.num_envs + 1)]
            actions = {agent: batch[: len(ids)] for agent, batch in actions.items()}
            envs.send(actions, ids)
            results = envs.recv(env_ids=ids)[:5]
        else:
            ids, results = np.arange(envs.num_envs), envs.step(actions)
        assert_equal_results(results, loop.step(actions, ids))
        seen.append(results[4])
        mask = np.isin(range(envs.num_envs), ids[results[4]["done"]]) & (envs.autoreset_mode is AutoresetMode.DISABLED)
        mask |= subsets & (random.random(envs.num_envs) < 0.05)
        if mask.any():
            assert_equal_results(envs.reset(options={"reset_mask": mask}), loop.reset(mask=mask))
    return seen


def module_of(name):
    """The version of an environment that is installed, which depends on Python's."""
    package, _, stem = name.rpartition(".")
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    versioned = max(each.name for each in modules if each.name.startswith(f"{stem}_v"))
    return importlib.import_module(f"{package}.{versioned}")


def real(name, **options):
    return module_of(name).parallel_env(**options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "name",
    [
        "mpe2.simple_spread",
        "mpe2.simple_tag",
        "mpe2.simple_speaker_listener",
        "pettingzoo.sisl.pursuit",
    ],
)
@pytest.mark.needs("games")
def test_a_real_environment_gives_the_results_of_a_plain_loop(name, mode):
    env_fns = [partial(real, name, max_cycles=cycles) for cycles in (4, 7, 9)]
    with ParallelVectorEnv(env_fns, state=name.startswith("mpe2"), autoreset_mode=mode, num_workers=2) as envs:
        assert sum(infos["done"].sum() for infos in follow_the_loop(envs, 20)) >= 6


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.needs("games")
def test_knights_and_archers_die_as_in_a_plain_loop(mode):
    env_fns = [partial(real, "pettingzoo.butterfly.knights_archers_zombies", spawn_delay=2, max_zombies=40)] * 2
    with ParallelVectorEnv(env_fns, autoreset_mode=mode) as envs:
        seen = follow_the_loop(envs, 170)
    assert any(infos["done"].any() for infos in seen)
    assert any(0 < sum(present[row] for present in infos["present"].values()) < 4 for infos in seen for row in (0, 1))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_agents_that_are_born_in_mid_episode_come_as_in_a_plain_loop(make_both, mode, copy):
    envs = make_both([partial(Colony, spaces.Box(1, 9, (WIDE,)))] * 4, state=True, autoreset_mode=mode, copy=copy)
    seen = follow_the_loop(envs, 40, subsets=True)
    assert any(infos["present"]["queen"].any() for infos in seen)
    assert len({infos["state"].tobytes() for infos in seen}) > 9, "each stays as it was given"


@settings(max_examples=times(20))
@given(strategies.fixed_spaces, st.sampled_from(AutoresetMode), seeds)
def test_agents_may_have_any_space(space, mode, seed):
    follow_the_loop(in_process([partial(Colony, space, ["a", 7, ("b", 1)])] * 3, autoreset_mode=mode), 15, seed, True)


@pytest.mark.parametrize("context", [method for method in START_METHODS if method != "fork"])
def test_other_start_methods_give_the_same(context):
    with ParallelVectorEnv([Colony] * 2, context=context, num_workers=1, state=True) as envs:
        follow_the_loop(envs, 10)


def test_an_absent_agent_is_blank_in_spaces_that_are_not_arrays(make_both):
    class Registered(PointSpace):
        pass

    spacecodec.register(Registered, **POINT_MAPPING)
    envs = make_both([partial(Colony, spaces.Dict({**ragged_space().spaces, "point": Registered()}))])
    queen = envs.reset(seed=0)[0]["queen"]
    assert (queen["text"], queen["sequence"], queen["custom"], queen["point"][0].x) == (("",), ((),), (None,), 0)


def test_the_spaces_are_in_the_order_of_the_agents_and_seeds_count_up(make_both):
    envs = make_both([Colony] * 3)
    observations, infos = envs.reset(seed=10, options={"level": 2})
    for each in (envs.single_observation_space, envs.single_action_space, envs.observation_space, envs.action_space):
        assert list(each) == list(observations) == list(infos["acting"]) == ["worker_2", "worker_10", "queen"]
    assert (envs.get_attr("last_seed"), envs.get_attr("last_options")) == ((10, 11, 12), ({"level": 2},) * 3)
    assert_same(envs.observations, observations)


def test_send_reset_and_calls_reach_an_environment_through_its_wrappers(make_both):
    envs = make_both([lambda: BaseParallelWrapper(Colony())] * 2)
    envs.send_reset([1, 0], seed=[5, 6])
    steps = envs.recv(env_ids=[1, 0])
    assert steps.infos["done"].tolist() == [False] * 2 != steps.infos["acting"]["worker_2"].tolist()
    assert not any(batch.any() for part in steps[1:4] for batch in part.values())
    envs.set_attr("note", "kept", env_ids=[1])
    assert envs.apply(lambda env: env.env.note) == envs.get_attr("note") == (None, "kept")
    assert envs.call("last_seed") == (6, 5)
    assert (envs.render(env_ids=[0]), envs.render_mode, envs.metadata["name"]) == (("time 0",), "ansi", "colony")
    with pytest.raises(AttributeError, match="honey"):
        envs.get_attr("honey")


@pytest.mark.needs("games")
def test_an_attribute_is_found_beneath_pettingzoos_converter():
    envs = in_process([partial(real, "mpe2.simple_spread")])
    envs.set_attr("max_cycles", 1)
    envs.set_attr("render_mode", "rgb_array")
    assert envs.apply(lambda env: (env.render_mode, env.unwrapped.render_mode)) == (("rgb_array",) * 2,)
    envs.reset()
    assert (envs.get_attr("max_cycles"), envs.step(envs.action_space.sample())[4]["done"].tolist()) == ((1,), [True])


class Stateful(Colony):
    state_space = None


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_state_needs_no_space(mode):
    follow_the_loop(in_process([Stateful] * 3, state=True, autoreset_mode=mode), 30, subsets=True)


def test_with_autoreset_disabled_an_ended_environment_waits_with_no_agent():
    envs = in_process([partial(Colony, length=1)], autoreset_mode="Disabled")
    envs.reset()
    envs.step(envs.action_space.sample())
    observations, *outcomes, infos = envs.step(envs.action_space.sample())
    assert infos["done"].all()
    assert not any(batch.any() for part in (observations, *outcomes, infos["present"]) for batch in part.values())


def returning(*changes, steps=1):
    """A colony of one agent, whose step has `changes` made to its five dicts."""

    class Changed(Colony):
        def step(self, actions):
            results = {"a": BOX.sample()}, {"a": 1}, {"a": False}, {"a": False}, {}
            return tuple(
                change(part) if callable(change) else part | change
                for part, change in zip(results, changes, strict=True)
            )

    envs = in_process([partial(Changed, names="ab")], state=True)
    envs.reset(seed=1)
    for _ in range(steps - 1):
        with pytest.raises(ValueError, match="one number"):
            envs.step({"a": [0], "b": [0]})
    return envs.step({"a": [0], "b": [0]})


def test_a_result_that_was_an_error_must_be_followed_by_a_reset():
    with pytest.raises(ResetNeeded, match="a result that was an error"):
        returning({}, {"a": None}, {}, {}, {}, steps=2)


def test_a_reward_is_kept_even_without_an_observation():
    observations, rewards, terminations, _, infos = returning(lambda _: {}, {"b": 2}, {"b": True}, {}, {})
    assert [part[agent].item() for part in (rewards, infos["present"]) for agent in "ab"] == [1, 2, True, True]
    assert not observations["a"].any()
    *_, terminations, _, infos = returning({}, {"b": 0}, {"b": True}, {}, {})
    assert not (terminations["b"] | infos["present"]["b"])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (({"c": 0}, {}, {}, {}, {}), ValueError, "'c', which is not in its `possible_agents`"),
        (({}, {"c": 0}, {}, {}, {}), ValueError, "'c', which is not in its `possible_agents`"),
        (({"a": [1, 2, 3]}, {}, {}, {}, {}), EncodeError, r"^\['a'\]: expected shape"),
        (({}, {"a": [1, 2]}, {}, {}, {}), EncodeError, r"\['a'\]: expected one number"),
        (({}, {"a": None}, {}, {}, {}), EncodeError, r"\['a'\]: expected one number"),
        (({}, {}, {"a": [True, False]}, {}, {}), EncodeError, r"\['terminations'\]\['a'\].*each agent one flag"),
        (({}, {}, {}, {}, {"state": 1}), ValueError, r"infos have \['state'\]"),
        (({}, {}, any, {}, {}), ValueError, "must return 5 dicts by agent"),
    ],
)
def test_a_result_that_has_no_place_is_an_error(changes, error, message):
    with pytest.raises(error, match=message):
        returning(*changes)


@pytest.mark.parametrize(
    ("env_fn", "error", "message"),
    [
        game(lambda: module_of("mpe2.simple_spread").env(), TypeError, "AEC.*aec_to_parallel"),
        (partial(gymnasium.make, "CartPole-v1"), TypeError, "use spacecodec.vector.AsyncVectorEnv"),
        (partial(Colony, names=["a", "done"]), ValueError, "cannot be named 'done'"),
        (partial(Colony, names=[]), ValueError, "`possible_agents`"),
        (partial(Colony, names="ab"), RuntimeError, "spaces differ"),
    ],
)
def test_an_environment_of_another_kind_is_refused(env_fn, error, message):
    with pytest.raises(error, match=message):
        ParallelVectorEnv([Colony, env_fn])


@pytest.mark.parametrize(
    ("actions", "error", "message"),
    [
        ({"a": [0]}, ValueError, r"missing for \['b'\]"),
        ({"a": [0], "b": [0], "c": [0]}, ValueError, r"\['c'\], which are not in `possible_agents`"),
        ([{"a": 0, "b": 0}], TypeError, "dict of batches by agent"),
        ({"a": [0], "b": [0, 0]}, EncodeError, r"\['b'\]: expected 1 actions"),
    ],
)
def test_wrong_actions_step_nothing(actions, error, message):
    envs = in_process([partial(Colony, names="ab")])
    envs.reset()
    for method in (envs.step, envs.send):
        with pytest.raises(error, match=message):
            method(actions)
    assert envs.get_attr("time") == (0,)


def test_a_step_before_a_reset_and_an_override_of_add_info_are_errors():
    envs = in_process([Colony])
    with pytest.raises(ResetNeeded, match="`reset` before `step`"):
        envs.step(envs.action_space.sample())
    with pytest.raises(TypeError, match="`_add_info` would never be called"):
        type("Own", (ParallelVectorEnv,), {"_add_info": lambda *_: {}})([Colony])


def test_the_others_results_survive_an_exception(make_both):
    envs = make_both([Colony] * 2)
    envs.reset(seed=0)
    envs.set_attr("trap", [fail], env_ids=[0])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step(envs.action_space.sample())
    assert envs.recv().infos["weather"].tolist() == [0.5]


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_restart_truncates_the_agents_that_were_to_act(make, mode):
    envs = make([Colony] * 2, autoreset_mode=mode, max_restarts=1, state=True)
    before, earlier = envs.reset(seed=0)
    envs.processes[1].kill()
    wait_until(partial(is_gone, envs.processes[1].pid))
    observations, rewards, terminations, truncations, infos = envs.step(envs.action_space.sample())
    is_same_step = mode is AutoresetMode.SAME_STEP
    last = infos["final_info"] if is_same_step else infos
    assert last["restarted"][1] & infos["done"][1]
    assert_same(last["state"][1], earlier["state"][1])
    for agent, acting in earlier["acting"].items():
        assert_same(infos["final_obs"][1][agent] if is_same_step else observations[agent][1], before[agent][1])
        assert (rewards[agent][1], terminations[agent][1]) == (0, False)
        assert truncations[agent][1] == last["present"][agent][1] == acting[1]
    assert envs.render()[1] == "time 0"
    if mode is AutoresetMode.DISABLED:
        envs.reset(options={"reset_mask": infos["done"]})
    assert envs.step(envs.action_space.sample())[4]["present"]["worker_2"][1]


def test_observations_are_normalised_by_agent():
    envs = wrappers.NormalizeObservation(in_process([Colony] * 2, autoreset_mode="SameStep"))
    envs.reset(seed=0)
    assert all(envs.step(envs.action_space.sample())[0] in envs.observation_space for _ in range(9))


@pytest.mark.parametrize(
    "env_fn", [Colony, partial(Scripted, terminated={"a": True}), partial(Scripted, reward={"a": 1})]
)
def test_async_vector_env_points_here(env_fn):
    with pytest.raises((TypeError, EncodeError), match="spacecodec.pettingzoo.ParallelVectorEnv"):
        AsyncVectorEnv([env_fn], num_workers=0).step([0])


@pytest.mark.parametrize(
    ("adapter", "module", "package"),
    [(name, name, name) for name in ("pettingzoo", "tianshou", "ray")]
    + [("sb3", "stable_baselines3", "stable-baselines3")],
)
def test_an_adapter_without_its_library_says_what_to_install(adapter, module, package):
    source = f"""
import sys
sys.modules[{module!r}] = None
try:
    import spacecodec.{adapter}
except ModuleNotFoundError as error:
    print(error)
"""
    (line,) = run_python("-c", source).stdout.splitlines()
    assert line.endswith(f"spacecodec.{adapter} needs `pip install {package}`.")
