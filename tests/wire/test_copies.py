import threading
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from spacecodec._wire.copies import copy_all, copy_data, keep_copy, read_copy
from spacecodec._wire.pickling import UnportableError
from tests.envs import Counter, Point

Pair = namedtuple("Pair", ["first", "second"])


class AttrDict(dict):
    __getattr__ = dict.__getitem__


def with_attribute(a, b):
    point = Point(a, None)
    vars(point)["extra"] = b
    return point


CONTAINERS = [
    (lambda a, b: AttrDict(a=a, b=b), lambda found: list(found.values())),
    (lambda a, b: [a, AttrDict(b=b)], lambda found: [found[0], found[1].b]),
    (lambda a, b: UserDict(a=a, b=b), lambda found: list(found.values())),
    (with_attribute, lambda point: [point.x, point.extra]),
    (lambda *both: list(both), list),
    (lambda *both: deque(both), list),
    (Pair, list),
    (Point, lambda point: [point.x, point.y]),
    (lambda a, b: OrderedDict(a=a, b=b), lambda found: list(found.values())),
    (lambda a, b: defaultdict(list, a=a, b=b), lambda found: list(found.values())),
    (lambda a, b: SimpleNamespace(a=a, b=b), lambda found: [found.a, found.b]),
    (lambda *both: np.fromiter(both, object), list),
]


@pytest.mark.parametrize("copy", [copy_all, copy_data])
@pytest.mark.parametrize("kept", [threading.Lock(), Counter()], ids=type)
@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS)
def test_an_array_is_copied_beside_what_goes_as_itself(copy, kept, pack, unpack):
    array = np.arange(3)
    container = pack(array, kept)
    copied = copy(container)
    array[0] = 9
    assert type(copied) is type(container)
    assert (unpack(copied)[0].tolist(), unpack(copied)[1] is kept) == ([0, 1, 2], True)


def test_a_container_that_holds_itself_is_copied_once():
    loop = [np.zeros(1)]
    loop.append(loop)
    copied = copy_data(loop)
    assert copied[1] is copied is not loop


class Scene:
    def __init__(self, *parts):
        self.parts = parts


def test_what_two_members_share_stays_shared():
    target = Scene()
    scene, copied = copy_all([Scene(target), target])
    assert scene.parts[0] is copied is not target


def test_an_object_that_refuses_leaves_no_half_made_copy():
    inner = Scene([1], threading.Lock())
    outer = Scene(inner)
    assert copy_all([outer, inner]) == [outer, inner]


@pytest.mark.parametrize("generator", [np.random.default_rng(), np.random.PCG64(), np.random.RandomState()], ids=type)
def test_a_random_generator_is_data(generator):
    assert copy_data(generator) is not generator


def test_a_kept_copy_gives_a_new_value_each_time_and_lasts_as_long_as_its_owner():
    owner = []
    number = keep_copy({1}, owner)
    read_copy(number).add(2)
    assert read_copy(number) == {1}
    owner.clear()
    with pytest.raises(UnportableError, match="gone"):
        read_copy(number)
