"""Hypothesis strategies for spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from tests.envs import PointSpace

DTYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]


def boxes(least=0):
    shapes = st.lists(st.integers(least, 3), max_size=3).map(tuple)
    return st.builds(_box, shapes, st.sampled_from(DTYPES))


class Box(spaces.Box):
    def sample(self, mask=None, probability=None):
        return np.asarray(super().sample())  # with no axes, Gymnasium gives a scalar for some dtypes


def _box(shape, dtype):
    return (spaces.Box if shape else Box)(
        -100 if dtype.kind in "if" else 0, 1 if dtype.kind == "b" else 100, shape, dtype.type
    )


discretes = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
multi_discretes = st.builds(
    lambda nvec, start, dtype: spaces.MultiDiscrete(nvec, dtype, start=np.full(np.shape(nvec), start)),
    st.sampled_from([[3], [2, 4, 1], [[2, 3], [4, 5]]]),
    st.integers(-2, 2),
    st.sampled_from([np.int64, np.int8]),
)
multi_binaries = st.builds(spaces.MultiBinary, st.sampled_from([1, 4, [2, 3]]))
texts = st.builds(spaces.Text, st.integers(1, 8), min_length=st.just(0), charset=st.just("ab\0é語😀"))


def arrays(least=0):
    return boxes(least) | discretes | multi_discretes | multi_binaries


def containers(members, least=0):
    entries = st.dictionaries(st.sampled_from(["a", "b", "c", "é", "", 7]), members, min_size=least, max_size=3)
    return st.builds(spaces.Tuple, st.lists(members, min_size=least, max_size=3)) | entries.map(
        lambda found: spaces.Dict(list(found.items()))
    )


def _any_nesting(members):
    options = st.lists(members, min_size=1, max_size=3)
    return containers(members, 1) | st.builds(spaces.Sequence, members) | st.builds(spaces.OneOf, options)


_features = st.builds(spaces.Box, st.just(0), st.just(1), st.sampled_from([(2,), (2, 2)])) | discretes
graphs = st.builds(spaces.Graph, _features, st.none() | _features)
_stackable = st.recursive(arrays() | texts, lambda members: containers(members, 1), max_leaves=3)
stacks = st.builds(spaces.Sequence, _stackable, stack=st.just(True))

fixed_spaces = st.recursive(arrays(), containers, max_leaves=8)
flat_spaces = st.recursive(arrays(1) | texts, lambda members: containers(members, 1), max_leaves=6)
unpickled_spaces = st.recursive(arrays() | texts | graphs | stacks, _any_nesting, max_leaves=5)
all_spaces = st.recursive(arrays() | texts | graphs | stacks | st.builds(PointSpace), _any_nesting, max_leaves=6)


def samples(space, count, seed):
    space.seed(seed)
    return [space.sample() for _ in range(count)]


seeds = st.integers(0, 1000)

shapes = st.lists(st.sampled_from([3, 2, 1, 4, 2, 3, 0]), max_size=3).map(tuple)


def random_index(random, shape, error_rate=0.0):
    """Any kind of index for an array of `shape`, with no negative integer. Each part is wrong at `error_rate`."""

    def wrong():
        return random.random() < error_rate

    def array(length):
        dims = [1 if random.random() < 0.2 else dim + wrong() for dim in picks[random.integers(len(picks)) :]]
        dtype = random.choice([dtype for dtype in DTYPES if dtype.kind in "iu"])
        positions = random.integers(max(length, 1) + wrong(), size=dims).astype(dtype)
        return random.choice([np.asarray, np.asfortranarray, np.ndarray.tolist, np.flip, _swapped])(positions)

    def bound():
        return random.choice([None, None, 2**70, -(2**70), *range(-5, 6)])

    picks = random.choice([2, 3, 1, 2, 3, 1, 0], random.integers(1, 3)).tolist()
    items, lengths = [], [*shape, *[2] * wrong()]
    while lengths and random.random() < 0.9:
        kind, used = random.choice(["int", "int", "slice", "slice", "array", "array", "mask", "new", "..."]), 1
        if kind == "int":
            position = random.integers(max(lengths[0], 1) + wrong())
            items.append(random.choice([int, int, np.uint8, np.int64, np.array])(position))
        elif kind == "slice":
            items.append(slice(bound(), bound(), bound() or None))
        elif kind == "array":
            items.append(array(lengths[0]))
        elif kind == "mask":
            used = random.integers(len(lengths) + 1)
            mask = random.random([length + wrong() for length in lengths[:used]]) < 0.6
            items.append(mask.tolist() if (used or items) and random.random() < 0.3 else mask)
        elif kind == "new" and items:
            used, items = 0, [*items, None] if random.random() < 0.5 else [None, *items]
        elif kind == "..." and (wrong() or not any(item is ... for item in items)):
            used, items = random.integers(len(lengths) + 1), [*items, ...]
        else:
            used = 0
        lengths = lengths[used:]
    return items[0] if len(items) == 1 and random.random() < 0.7 else tuple(items)


def _swapped(array):
    return array.astype(array.dtype.newbyteorder())
