import os
import signal
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.systems import lack_of

pytest.register_assert_rewrite(
    "tests.aio.contract", "tests.helpers", "tests.vector.contract", "tests.vector.row_kinds", "tests.wrappers.plays"
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the programs that we run would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Programs that the tests run must import this build, and the test environments.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# The idle threads of OpenBLAS and torch spin, at each import and after each call, on cores that other tests need.
if os.environ.get("SPACECODEC_DEPTH") != "full":
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SETTING_NAMES = ("make", "make_both", "make_any", "setting")


def pytest_collection_modifyitems(config, items):
    from tests.helpers import DEPTH

    for item in items:
        for mark in item.iter_markers("needs"):
            if reason := lack_of(*mark.args):
                item.add_marker(pytest.mark.skip(reason=reason))
    if DEPTH != "full":
        kept = one_of_each_group(items, DEPTH)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def one_of_each_group(items, depth):
    """The groups of a test take turns, so that between them they meet every setting of the workers."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        tests[item.nodeid.partition("[")[0]][group_of(item, depth)].append(item)
    return {
        group[turn % len(group)]
        for test, groups in tests.items()
        for turn, group in enumerate(groups.values(), zlib.crc32(test.encode()))
    }


def group_of(item, depth):
    """In a sample, the cases of a test that can run are one group. Else, those that differ only in their workers."""
    if depth == "sample":
        return item.get_closest_marker("skip") is None
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if all(params.get(name, "in-process") == "in-process" for name in SETTING_NAMES):
        return item
    return tuple(id(value) for name, value in params.items() if name not in SETTING_NAMES)
