"""The error of an adapter whose library is not installed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing(package: str, adapter: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as missing:
        raise ModuleNotFoundError(f"{missing}. {adapter} needs `pip install {package}`.", name=missing.name) from None
