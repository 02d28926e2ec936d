import pickle
import threading

import pytest

from spacecodec._wire.pickling import UnportableError, dumps, loads, ship
from tests.helpers import run_python


def local_class():
    class Local:
        value = 1

    return Local


def test_a_local_class_comes_back_as_itself_and_not_as_its_namesake():
    classes = [local_class(), local_class()]
    assert loads(dumps(classes)) == classes


def test_a_shipped_function_brings_its_classes_as_they_are_and_their_instances_return(tmp_path):
    cls = local_class()
    dumps(cls)
    cls.value = 2
    (tmp_path / "function").write_bytes(pickle.dumps(ship([lambda: (cls(), cls.value)], lambda _: False)))
    source = "import pickle; from spacecodec._wire.pickling import *; shipped = pickle.load(open('function', 'rb')); "
    run_python("-c", source + "open('result', 'wb').write(dumps(unship(*shipped)[0]()))", cwd=tmp_path)
    instance, value = loads((tmp_path / "result").read_bytes())
    assert (type(instance), value) == (cls, 2)


def test_what_cannot_travel_is_one_kind_of_error():
    with pytest.raises(UnportableError, match="lock cannot be pickled"):
        dumps(threading.Lock())
    with pytest.raises(UnportableError, match="cannot be rebuilt"):
        loads(b"cnowhere\nNothing\n.")
