# Everything here is for Cython: see _batches.pxd.
