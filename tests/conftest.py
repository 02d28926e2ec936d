import os
import signal
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.systems import lack_of

pytest.register_assert_rewrite("tests.helpers", "tests.vector.contract", "tests.wrappers.plays")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the programs that we run would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Programs that the tests run must import this build, and the test environments.
os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")

SETTING_NAMES = ("make", "make_both", "make_any", "setting")


def pytest_collection_modifyitems(config, items):
    from tests.helpers import BRIEF

    for item in items:
        for mark in item.iter_markers("needs"):
            if reason := lack_of(*mark.args):
                item.add_marker(pytest.mark.skip(reason=reason))
    if BRIEF:
        spare = spare_settings(items)
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]


def spare_settings(items):
    """Each case keeps one setting of its workers, and the cases of a test take turns."""
    cases = defaultdict(lambda: defaultdict(list))
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if any(params.get(name, "in-process") != "in-process" for name in SETTING_NAMES):
            others = [id(value) for name, value in params.items() if name not in SETTING_NAMES]
            cases[item.nodeid.partition("[")[0]][tuple(others)].append(item)
    spare = set()
    for test, groups in cases.items():
        for turn, group in enumerate(groups.values(), zlib.crc32(test.encode())):
            spare |= set(group) - {group[turn % len(group)]}
    return spare
