"""Nodes, layouts, buffers and flattening."""

import sys

from spacecodec._codec import buffer, compile, flatten
from spacecodec._codec.codec import Codec, allocate, nbytes, read, write, write_batch

# Where the pickles of version 0.1.0 look for the public names.
__all__ = ["Codec", "allocate", "nbytes", "read", "write", "write_batch"]
sys.modules.update({"spacecodec._buffer": buffer, "spacecodec._compile": compile, "spacecodec._flatten": flatten})
