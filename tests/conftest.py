import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
