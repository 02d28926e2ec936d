"""Nodes, layouts, buffers and flattening."""

from spacecodec._codec.codec import Codec

__all__ = ["Codec"]  # pickles made by version 0.1.0 name it here
