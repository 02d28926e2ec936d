# Everything here is for Cython: see shapes.pxd.
