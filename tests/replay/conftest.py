from tests.vector.conftest import make, make_both  # noqa: F401
