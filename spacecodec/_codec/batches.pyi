# Everything here is for Cython: see batches.pxd.
