"""Each wrapper against Gymnasium's put round each environment, or a plain loop, in any mode and order of calls."""

from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import leaves, take, wrappers
from tests import strategies
from tests.envs import nested_space
from tests.helpers import assert_same, times
from tests.strategies import seeds
from tests.wrappers.plays import (
    NUM_ENVS,
    assert_close,
    assert_same_plays,
    in_process,
    modes,
    play,
    ppo_stack,
    wanderers,
)

BOX = spaces.Box(-2, 3, (2,))
ragged = strategies.texts | st.builds(spaces.Sequence, strategies.discretes) | strategies.graphs
stackable = st.recursive(strategies.arrays() | ragged, lambda members: strategies.containers(members, 1), max_leaves=4)
floats = st.builds(spaces.Box, st.just(-2), st.just(3), st.sampled_from([(1,), (2, 3)]), st.sampled_from("fd"))
nests = st.recursive(floats | floats | strategies.discretes | strategies.texts, strategies.containers, max_leaves=4)
nests_with_floats = st.builds(lambda box, nest: spaces.Dict(z=box, nest=nest), floats, nests)


def inside_and_outside(make, both_spaces, inside, outside):
    return outside(make(wanderers(*both_spaces))), make(wanderers(*both_spaces, inside=inside))


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@settings(max_examples=times(100))
@given(stackable, modes, seeds, st.integers(2, 4), st.sampled_from(["reset", "zero", "sample"]), st.booleans())
def test_frame_stacks(space, mode, seed, size, padding, copy):
    padding = strategies.samples(deepcopy(space), 1, seed)[0] if padding == "sample" else padding
    if isinstance(padding, str) and padding == "zero" and "Graph" in repr(space):
        padding = "reset"  # Gymnasium 1.1 has no valid zero for one
    pair = inside_and_outside(
        partial(in_process, autoreset_mode=mode, copy=copy),
        [space],
        partial(gymnasium.wrappers.FrameStackObservation, stack_size=size, padding_type=padding),
        partial(wrappers.FrameStackObservation, stack_size=size, padding_type=padding),
    )
    assert_same_plays(*pair, seed, calls=25)


@settings(max_examples=times(50))
@given(strategies.flat_spaces, modes, seeds)
def test_flat_observations(space, mode, seed):
    make = partial(in_process, autoreset_mode=mode)
    pair = inside_and_outside(make, [space], gymnasium.wrappers.FlattenObservation, wrappers.FlattenObservation)
    assert_same_plays(*pair, seed, calls=25)


@settings(max_examples=times(30))
@given(strategies.all_spaces, modes, seeds)
def test_transformed_observations(space, mode, seed):
    twice = spaces.Tuple([space, space])
    pair = inside_and_outside(
        partial(in_process, autoreset_mode=mode),
        [space],
        lambda env: gymnasium.wrappers.TransformObservation(env, lambda value: (value, value), twice),
        lambda envs: wrappers.TransformObservation(envs, lambda batch: (batch, batch), single_observation_space=twice),
    )
    assert_same_plays(*pair, seed, calls=25)


def at(nest, path):
    return at(nest[path[0]], path[1:]) if path else nest


def mapped(space, value, function):
    """`value` with `function(leaf's space, leaf's value)` in place of each Box's."""
    if isinstance(space, spaces.Dict):
        return {key: mapped(space[key], part, function) for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(mapped(*pair, function) for pair in zip(space, value, strict=True))
    return function(space, value) if isinstance(space, spaces.Box) else value


@settings(max_examples=times(50))
@given(floats | nests_with_floats, modes, seeds, st.booleans())
def test_clipped_and_rescaled_actions(space, mode, seed, clips):
    def convert(box, action):
        return np.clip(3 * action, -2, 3) if clips else (action + 1) * 2.5 - 2

    def triple(actions):
        return mapped(space, actions, lambda _, batch: 3 * batch)

    ours = in_process(wanderers(BOX, space), autoreset_mode=mode)
    ours = wrappers.TransformAction(wrappers.ClipAction(ours), triple) if clips else wrappers.RescaleAction(ours, -1, 1)
    inside = partial(gymnasium.wrappers.TransformAction, func=lambda a: mapped(space, a, convert), action_space=None)
    theirs = in_process(wanderers(BOX, space, inside=inside), autoreset_mode=mode)
    for pair in zip(play(ours, seed, space), play(theirs, seed, space), strict=True):
        assert_close(*pair)
    for leaf, inner in zip(leaves(ours.single_action_space), leaves(space), strict=True):
        limit = np.inf if clips else 1
        assert leaf.space == (spaces.Box(-limit, limit, inner.shape, inner.dtype) if at_box(inner) else inner.space)


def at_box(leaf):
    return isinstance(leaf.space, spaces.Box)


@settings(max_examples=times(50))
@given(modes, seeds)
def test_episode_statistics(mode, seed):
    make = partial(in_process, autoreset_mode=mode)
    pair = inside_and_outside(make, [BOX], gymnasium.wrappers.RecordEpisodeStatistics, wrappers.RecordEpisodeStatistics)
    returns = []
    for ours, theirs in zip(*(play(envs, seed, calls=60) for envs in pair), strict=True):
        infos = theirs.infos.get("final_info", {}) if mode is AutoresetMode.SAME_STEP else theirs.infos
        assert ("episode" in ours.infos) == ("episode" in infos)
        if "episode" in infos:
            assert_same(ours.infos["_episode"], infos["_episode"])
            assert_same([ours.infos["episode"][key] for key in "rl"], [infos["episode"][key] for key in "rl"])
            returns += infos["episode"]["r"][infos["_episode"]].tolist()
    assert list(pair[0].return_queue) == returns


@settings(max_examples=times(80))
@given(floats | nests_with_floats, modes, seeds, st.sampled_from([None, 0.7]), st.booleans())
def test_normalized_observations(space, mode, seed, clip, copy):
    bare = in_process(wanderers(space), autoreset_mode=mode)
    ours = wrappers.NormalizeObservation(in_process(wanderers(space), autoreset_mode=mode, copy=copy), clip=clip)
    paths = {id(leaf.space): leaf.path for leaf in leaves(space) if at_box(leaf)}
    statistics = {path: RunningMeanStd(shape=at(space, path).shape) for path in paths.values()}

    def normalized(box, value):
        statistic = statistics[paths[id(box)]]
        value = (value - statistic.mean) / np.sqrt(statistic.var + 1e-8)
        return (value if clip is None else value.clip(-clip, clip)).astype(np.float32)

    for actual, raw in zip(play(ours, seed), play(bare, seed), strict=True):
        for path, statistic in statistics.items():
            statistic.update(at(raw.observations, path)[raw.new].astype(np.float64))
        for row in np.flatnonzero(raw.infos.get("_final_obs", [])):
            raw.infos["final_obs"][row] = mapped(space, raw.infos["final_obs"][row], normalized)
        assert_close(actual, raw._replace(observations=mapped(space, raw.observations, normalized)), 1e-6)
        assert take(ours.single_observation_space, actual.observations, 0) in ours.single_observation_space
    for path, statistic in statistics.items():
        assert_close(vars(at(ours.obs_rms, path)), vars(statistic), 1e-12)


@settings(max_examples=times(50))
@given(modes, seeds)
def test_normalized_rewards(mode, seed):
    bare, inner = (in_process(wanderers(BOX), autoreset_mode=mode) for _ in range(2))
    ours, statistic = wrappers.NormalizeReward(inner, gamma=0.9), RunningMeanStd()
    sums, ended = np.zeros(NUM_ENVS), np.zeros(NUM_ENVS, bool)
    for actual, raw in zip(play(ours, seed), play(bare, seed), strict=True):
        sums[raw.env_ids[raw.resets]] = ended[raw.env_ids[raw.resets]] = 0
        if raw.rewards is not None:
            rows = ~raw.resets & ~ended[raw.env_ids]
            ids = raw.env_ids[rows]
            sums[ids] = sums[ids] * 0.9 * ~raw.terminations[rows] + raw.rewards[rows]
            if rows.any():
                statistic.update(sums[ids])
            ended[raw.env_ids] = raw.terminations | raw.truncations
            if mode is AutoresetMode.SAME_STEP:
                sums[ended] = ended[ended] = 0
            assert_close(actual, raw._replace(rewards=raw.rewards / np.sqrt(statistic.var + 1e-8)), 1e-12)
        assert_close(ours.accumulated_reward, sums, 1e-12)


def whole_stack(envs):
    return wrappers.FrameStackObservation(wrappers.FlattenObservation(ppo_stack(envs)), 3)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copy", [True, False])
def test_a_stack_over_workers_gives_what_it_does_in_one_process(make, mode, copy):
    env_fns = wanderers(spaces.Dict(nested_space(), large=spaces.Box(0, 1, (1100,))), BOX)
    stacks = (
        whole_stack(make(env_fns, autoreset_mode=mode, copy=copy)),
        whole_stack(in_process(env_fns, autoreset_mode=mode)),
    )
    assert_same_plays(*stacks, 1, partial(assert_close, tolerance=0), calls=60)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_send_and_recv_of_all_give_what_step_gives_and_no_result_changes_afterwards(make_both, mode):
    sent, stepped = (whole_stack(make_both(wanderers(nested_space(), BOX), autoreset_mode=mode)) for _ in range(2))
    kept, copies = [sent.reset(seed=0)], [deepcopy(stepped.reset(seed=0))]
    for _ in range(30):
        actions = sent.action_space.sample()
        sent.send(actions)
        kept.append(sent.recv()[:5])
        copies.append(deepcopy(stepped.step(actions)))
    assert_close(kept, copies, tolerance=0)
    assert sent.state_dict() == stepped.state_dict()
