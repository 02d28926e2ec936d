"""Compiled codecs that put any Gymnasium space into one shared buffer and read it back as batched views."""

from importlib.util import find_spec as _find_spec

__version__ = "0.2.0"

if _find_spec("spacecodec._os.platform") is None:
    raise ImportError(
        "spacecodec's compiled modules are not built for this Python. "
        "In the checkout, run `make build` (which builds for .venv) or `pip install -e .`"
    )

from spacecodec._codec.codec import Buffer, Codec, allocate, nbytes, read, stack, take, write, write_batch
from spacecodec._codec.compile import Leaf, leaves, register
from spacecodec._codec.flatten import flatten_batch, unflatten_batch
from spacecodec.errors import CapacityError, EncodeError, LayoutError, WorkerError

__all__ = [
    "Buffer",
    "CapacityError",
    "Codec",
    "EncodeError",
    "LayoutError",
    "Leaf",
    "WorkerError",
    "allocate",
    "flatten_batch",
    "leaves",
    "nbytes",
    "read",
    "register",
    "stack",
    "take",
    "unflatten_batch",
    "write",
    "write_batch",
]
