"""The tensors of torch and JAX.

A tensor can only exist once its library is loaded, so `sys.modules` is asked and nothing is imported.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    return is_torch(value) or isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def to_numpy(value: Any) -> NDArray[Any]:
    """Like `np.asarray`, but also for tensors that need gradients, sit on a device or have a dtype NumPy lacks."""
    if is_torch(value):
        try:
            return np.asarray(value.numpy(force=True))
        except TypeError:
            return np.asarray(value.float().numpy(force=True))
    if isinstance(value, (list, tuple)):
        return np.asarray([to_numpy(item) for item in value])
    array = np.asarray(value)
    is_extension = array.dtype.isbuiltin == 2 and np.can_cast(array.dtype, np.float32)  # bfloat16 and its kin
    return array.astype(np.float32) if is_extension else array
