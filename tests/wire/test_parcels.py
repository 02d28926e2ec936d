import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from spacecodec._wire.parcels import copy_all, copy_data, deposit, fetch
from spacecodec._wire.pickling import UnportableError
from tests.envs import Counter, Point

Pair = namedtuple("Pair", ["first", "second"])
CONTAINERS = [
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


def test_a_parcel_gives_a_new_copy_each_time_and_lasts_as_long_as_its_owner():
    owner = []
    number = deposit({1}, owner)
    fetch(number).add(2)
    assert fetch(number) == {1}
    owner.clear()
    with pytest.raises(UnportableError, match="gone"):
        fetch(number)
