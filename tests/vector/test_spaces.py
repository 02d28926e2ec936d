"""Observations and actions of every kind, through real workers."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import EncodeError, LayoutError, flatten_batch, register
from spacecodec.vector import AsyncVectorEnv
from spacecodec.wrappers import FlattenObservation
from tests.codec.test_custom_spaces import Columns
from tests.envs import POINT_MAPPING, WIDE, Point, PointSpace, Sampler, Scripted, nested_space, ragged_space
from tests.helpers import assert_same, assert_same_rollout, concatenate, times
from tests.strategies import all_spaces
from tests.systems import QUICK


@settings(max_examples=times(60))
@given(all_spaces, st.sampled_from([(True, 1), (False, 1), (True, 0)]), st.booleans())
def test_any_space_serves_for_observations_and_actions(space, setting, is_wide):
    observed = spaces.Tuple([space, spaces.Box(0, 1, (2 * WIDE if is_wide else 1,))])
    models = [Sampler(observed, space) for _ in range(2)]
    env_fns, (shared_memory, num_workers) = [partial(Sampler, observed, space)] * 2, setting
    with AsyncVectorEnv(env_fns, shared_memory, context=QUICK, num_workers=num_workers) as envs:
        assert_same(
            envs.reset(seed=0)[0], concatenate(observed, [env.reset(seed=i)[0] for i, env in enumerate(models)])
        )
        space.seed(0)
        actions = [space.sample(), space.sample()]
        expected = concatenate(observed, [env.step(None)[0] for env in models])
        assert_same(envs.step(concatenate(space, actions))[0], expected)
        for (received,), action in zip(envs.get_attr("actions"), actions, strict=True):
            assert_same(concatenate(space, [received]), concatenate(space, [action]))


@pytest.mark.parametrize("space", [nested_space(), nested_space()["arms"]], ids=["dict", "tuple of dicts"])
def test_nested_batches_are_in_the_observation_space_and_can_be_transformed(make_both, space):
    envs = make_both([partial(Sampler, space)] * 3)
    assert envs.reset(seed=0)[0] in envs.observation_space
    wrap = partial(wrappers.vector.VectorizeTransformObservation, wrapper=wrappers.FlattenObservation)
    assert_same_rollout(wrap(envs), wrap(SyncVectorEnv([partial(Sampler, space)] * 3)), 5)


def test_a_value_past_its_room_takes_the_pipe_and_the_run_goes_on(make):
    space, texts = spaces.Text(9), ["short", "é" * 3_000_000, "", "x" * 2_000_000]
    envs = make(
        [partial(Scripted, space, obs=partial(next, iter(texts)))] * 1 + [partial(Scripted, space, obs="a")] * 2
    )
    envs.reset()
    assert [envs.step([0, 0, 0])[0] for _ in texts] == [(text, "a", "a") for text in texts]
    envs = make([partial(Sampler, spaces.Discrete(2), space)] * 3)
    envs.reset()
    envs.step(texts[1:])
    envs.step(texts[:3])
    assert envs.get_attr("actions") == ([texts[1], texts[0]], [texts[2], texts[1]], [texts[3], texts[2]])


def test_a_registration_in_the_parent_reaches_the_workers(make_any):
    class Rounded(PointSpace):
        pass

    register(Rounded, **{**POINT_MAPPING, "encode": lambda point: (round(point.x), round(point.y))})
    envs = make_any([lambda: Sampler(Rounded(), Rounded())] * 2)
    assert type(envs.single_observation_space) is Rounded
    assert all({point.x, point.y} <= {0, 1} for point in envs.reset()[0])
    envs.step((Point(0.9, 0.1),) * 2)
    assert envs.get_attr("actions") == ([Point(1, 0)],) * 2


def test_a_spaces_own_batching_is_honoured(make_both):
    env_fns = [partial(Sampler, Columns(0, 1, (2,)), Columns(0, 1, (2,)))] * 3
    envs, oracle = make_both(env_fns), SyncVectorEnv(env_fns)
    assert_same_rollout(envs, oracle, 3)
    assert_same(envs.get_attr("actions"), oracle.get_attr("actions"))


GRID = np.arange(6).reshape(3, 2)


@pytest.mark.parametrize(
    "actions",
    [
        GRID / 7,
        GRID.astype(np.int8),
        GRID.astype(np.float16),
        np.asfortranarray(GRID),
        GRID[:, 0],
        GRID[:, 0] > 1,
        GRID[:, :, None],
        GRID.astype(object),
        GRID.tolist(),
        [1, 2.5, np.float32(3)],
        [np.ones(1), np.ones(2), None],
        np.ones((3, 5000)),
    ],
)
def test_an_environment_gets_the_action_that_gymnasium_would_hand_it(make_both, actions):
    envs = make_both([partial(Sampler, spaces.Discrete(2), spaces.Box(0, 1, (2,)))] * 3)
    envs.reset()
    envs.step(actions)
    envs.step(np.zeros((3, 2)))  # must not change the actions that were kept
    assert_same([kept[0] for kept in envs.get_attr("actions")], list(iterate(envs.action_space, actions)))


def test_an_observation_is_converted_by_the_codecs_rules_and_left_untouched(make_both):
    envs = make_both([partial(Scripted, obs=np.array([0.1, 20.0]))] * 3)
    envs.reset()
    assert_same(envs.step([0, 0, 0])[0], np.array([[0.1, 20]] * 3, np.float32))
    assert_same(envs.get_attr("results")[0]["obs"], np.array([0.1, 20.0]))
    envs = make_both([partial(Scripted, spaces.Dict(a=spaces.Discrete(2)), obs={"a": 0.5})])
    envs.reset()
    with pytest.raises(EncodeError, match=r"\['a'\].*0\.5"):
        envs.step([0])


@pytest.mark.parametrize("space", [nested_space(), ragged_space(), spaces.Box(0, 1, (WIDE,))])
def test_an_empty_send_gives_empty_batches(make_both, space):
    envs = make_both([partial(Sampler, space)] * 3)
    envs.reset()
    envs.send([], [])
    steps = envs.recv()

    def emptied(batch, space):
        if isinstance(space, spaces.Dict):
            return {key: emptied(batch[key], space[key]) for key in space}
        return tuple(map(emptied, batch, space)) if isinstance(space, spaces.Tuple) else batch[:0]

    assert_same(steps.observations, emptied(envs.observations, space))
    assert [part.shape for part in (*steps[1:4], steps.env_ids)] == [(0,)] * 4
    assert steps.infos == {}


@pytest.mark.parametrize(
    ("spaces_of_second", "options", "message"),
    [
        ((spaces.Box(0, 2, (2,)),), {}, "observation spaces differ.*environment 1.*'different'"),
        ((spaces.Box(0, 1, (2,)), spaces.Discrete(3)), {}, "action spaces differ"),
        ((spaces.Box(0, 1, (3,)),), {"observation_mode": (spaces.Box(0, 1, (2, 2)), spaces.Box(0, 1, (2,)))}, "shape"),
    ],
)
def test_spaces_that_differ_are_refused(spaces_of_second, options, message):
    with pytest.raises(RuntimeError, match=message):
        AsyncVectorEnv([partial(Sampler, spaces.Box(0, 1, (2,))), partial(Sampler, *spaces_of_second)], **options)


@pytest.mark.parametrize(
    "around",
    [spaces.Sequence, lambda part: spaces.OneOf([part]), lambda part: spaces.Dict(a=spaces.Tuple([part]))],
)
def test_a_custom_space_without_equality_is_compared_by_class_wherever_it_is(around):
    def with_sizes(*sizes):
        parts = [around(spaces.Tuple([PointSpace(), spaces.Discrete(size)])) for size in sizes]
        return AsyncVectorEnv([partial(Sampler, part) for part in parts], num_workers=0)

    assert with_sizes(2, 2).num_envs == 2
    with pytest.raises(RuntimeError, match="observation space"):
        with_sizes(2, 3)


def test_flatten_observation_equals_gymnasiums_wrapper():
    env_fns = [partial(Sampler, nested_space())] * 3
    ours, theirs = (
        FlattenObservation(SyncVectorEnv(env_fns)),
        wrappers.vector.FlattenObservation(SyncVectorEnv(env_fns)),
    )
    assert ours.observation_space == theirs.observation_space
    assert ours.single_observation_space.dtype == theirs.single_observation_space.dtype
    assert_same_rollout(ours, theirs, 6)


def test_flatten_observation_takes_keys_and_flattens_final_observations():
    space, options = nested_space(), {"keys": ["items", ("arms", 0)], "one_hot": False}
    model = Sampler(space)
    with AsyncVectorEnv([partial(Sampler, space)], autoreset_mode="SameStep") as inner:
        envs = FlattenObservation(inner, **options)
        assert envs.single_observation_space.high.tolist() == [3, 2] + [1] * 8
        assert envs.reset(seed=0)[0] in envs.observation_space
        model.reset(seed=0)
        for _ in range(4):
            infos, final = envs.step([0])[4], model.step(0)[0]
    assert_same(infos["final_obs"][0], flatten_batch(space, concatenate(space, [final]), **options)[0])


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, list])
@pytest.mark.parametrize("leaf", [spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (3, 2)), spaces.MultiDiscrete([2, 2, 2])])
def test_one_action_does_not_pass_for_a_batch(make_both, leaf, convert):
    envs = make_both([partial(Sampler, spaces.Discrete(2), spaces.Dict(arm=leaf, grip=spaces.Box(0, 1, (1,))))] * 3)
    envs.reset()
    actions = envs.action_space.sample()
    message = r"\['arm'\]: expected a batch of shape \(3, 3.*got one action of shape \(3,.*`action_space.sample\(\)`"
    for start in (envs.step, envs.send):
        with pytest.raises(EncodeError, match=message):
            start({**actions, "arm": convert(leaf.sample())})
    assert envs.get_attr("actions") == ([], [], [])
    envs.step({"arm": convert(actions["arm"]), "grip": convert(np.zeros(3))})
    envs.send({"arm": convert(actions["arm"][:1]), "grip": convert(np.zeros(1))}, [0])


@pytest.mark.parametrize(
    ("space", "mask", "count"),
    [
        (spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]), None, 2),
        (spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)), None, 3),
        (spaces.Sequence(spaces.Box(0, 1, (3,)), stack=True), (3, None), 3),
    ],
)
def test_nor_does_one_that_is_no_array_leaf(space, mask, count):
    envs = AsyncVectorEnv([partial(Sampler, spaces.Discrete(2), space)] * count, num_workers=0)
    envs.reset()
    with pytest.raises(EncodeError, match=f"expected a batch of {count} actions, got one action"):
        envs.step(space.sample(mask))
    envs.step(envs.action_space.sample())


def doubled(value, join):
    for _ in range(30):
        value = join([value, value])
    return value


def test_a_space_with_too_many_leaves_is_refused_at_once(make_both):
    def env_fn():
        env = Scripted()
        env.action_space = doubled(spaces.Discrete(2), spaces.Tuple)
        return env

    with pytest.raises(LayoutError, match="too many leaves; the limit is 1,000,000"):
        make_both([env_fn] * 2)


@pytest.mark.parametrize("leaf", [0, (), np.zeros(1000)], ids=["number", "empty", "array"])
@pytest.mark.parametrize("join", [list, lambda pair: dict(enumerate(pair))], ids=["lists", "dicts"])
def test_such_an_info_is_refused_too(make_both, leaf, join):
    envs = make_both([partial(Scripted, info=lambda: {"tree": doubled(leaf, join)})])
    envs.reset()
    with pytest.raises(Exception, match=r"info\['tree'\].*too many leaves; the limit is 50,000,000"):
        envs.step([0])
