# Everything here is for Cython: see _values.pxd.
