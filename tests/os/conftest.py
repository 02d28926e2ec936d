from tests.systems import WINDOWS
from tests.vector.conftest import make, starting  # noqa: F401

collect_ignore = [] if WINDOWS else ["test_windows.py"]
