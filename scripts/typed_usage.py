"""Calls that a user's type checker must accept, or refuse. `make lint` checks this file; nothing runs it."""

import multiprocessing

import numpy as np
from gymnasium import spaces

import spacecodec

space = spaces.Discrete(2)
buf = spacecodec.allocate(space, (2, 3), memory=np.memmap("replay", mode="w+", shape=999))
spacecodec.Codec(space).allocate(buf.shape, memory=np.zeros(999))
spacecodec.allocate(space, 2, memory=multiprocessing.RawArray("b", 999))
spacecodec.write(space, 1, np.zeros(999, np.uint8), (0, np.int64(1)))
spacecodec.write_batch(space, [0, 1], buf, (slice(None), 0))
spacecodec.take(space, spacecodec.read(space, buf, (np.arange(2), ...), keys=None), [0, 1])

spacecodec.allocate(space, 2, memory="text")  # type: ignore[arg-type]
spacecodec.write(space, 1, buf, slice(2))  # type: ignore[arg-type]
