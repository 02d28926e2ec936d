"""Running means and variances, kept in Gymnasium's `RunningMeanStd`, and observations normalised by them.

Users assign, share and pickle those objects, so their attributes are read at every step. All sums are in float64.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport uint8_t

from spacecodec._codec.leaves cimport ArrayLeaf
from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._wire.arrays cimport cast, new_array, new_scalar
from spacecodec.wrappers._batches cimport rows_in

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec._codec.compile import compile_space

cnp.import_array()

ctypedef fused number:
    float
    double
    uint8_t

cdef cnp.dtype FLOAT32 = np.dtype(np.float32), FLOAT64 = np.dtype(np.float64)
cdef object RUNNING_MEAN_STD = RunningMeanStd


@cython.final
@cython.auto_pickle(True)
cdef class Normalizer:
    """Normalises the leaves at `paths`. Their statistics nest as the space does."""

    cdef Tree tree
    cdef list chosen

    def __init__(self, space, paths):
        cdef LeafNode leaf
        self.tree = compile_space(space)
        self.chosen = [leaf.index for leaf in self.tree.leaves if leaf.path in paths]

    def __call__(self, batch, statistics, double epsilon, clip, counted):
        """`counted` is an index of the rows that first enter the statistics, or None for all."""
        cdef list parts = self.tree.split(batch)
        cdef double limit = INFINITY if clip is None else clip
        cdef ArrayLeaf leaf
        for index in self.chosen:
            leaf, statistic = self.tree.leaves[index], statistics
            for key in leaf.path:
                statistic = statistic[key]
            rows = in_loop_dtype(rows_in(leaf, parts[index]))
            add_rows(statistic, rows if counted is None else rows[counted])
            parts[index] = normalized(rows, statistic, epsilon, limit)
        return self.tree.root.join(parts)


cdef cnp.ndarray in_loop_dtype(cnp.ndarray rows):
    """`rows` as a contiguous array of one of the dtypes that there are loops for."""
    if cnp.PyArray_TYPE(rows) in (cnp.NPY_FLOAT32, cnp.NPY_UINT8) and cnp.PyArray_ISCARRAY_RO(rows):
        return rows
    return cast(rows, FLOAT64)


cdef cnp.ndarray doubles(object statistic, str name, Py_ssize_t size):
    cdef cnp.ndarray array
    value = getattr(statistic, name)
    if isinstance(value, float):  # NumPy is slow to make an array of one
        array = new_array(FLOAT64, 0, NULL)
        (<double*>array.data)[0] = value
    else:
        array = cast(value, FLOAT64)
    if cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"the running `{name}` has the shape {np.shape(array)}, but the values have {size} numbers")
    return array


cdef int add_rows(object statistic, cnp.ndarray rows) except -1:
    """`statistic.update(rows)`. As that does, it binds new arrays and leaves the old ones as they were."""
    if rows.shape[0] == 0:
        return 0
    if type(statistic) is not RUNNING_MEAN_STD:
        statistic.update(rows)
        return 0
    rows = in_loop_dtype(rows)
    cdef Py_ssize_t i, width = cnp.PyArray_SIZE(rows) // rows.shape[0]
    cdef cnp.ndarray old_means = doubles(statistic, "mean", width), old_variances = doubles(statistic, "var", width)
    cdef cnp.ndarray means = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef cnp.ndarray variances = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef double* mean = <double*>means.data
    cdef double* variance = <double*>variances.data
    cdef double old_count = statistic.count, total = old_count + rows.shape[0], shift
    cdef double old_share = old_count / total, new_share = rows.shape[0] / total
    if cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT32:
        find_moments(<float*>rows.data, rows.shape[0], width, mean, variance)
    elif cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT64:
        find_moments(<double*>rows.data, rows.shape[0], width, mean, variance)
    else:
        find_moments(<uint8_t*>rows.data, rows.shape[0], width, mean, variance)
    for i in range(width):
        shift = mean[i] - (<double*>old_means.data)[i]
        mean[i] = (<double*>old_means.data)[i] + shift * new_share
        variance[i] = (variance[i] + shift * shift * old_share) * new_share
        variance[i] += (<double*>old_variances.data)[i] * old_share
    statistic.mean, statistic.var, statistic.count = unboxed(means), unboxed(variances), total
    return 0


cdef inline object unboxed(cnp.ndarray array):
    return array if array.ndim else new_scalar(array.data, FLOAT64, NULL)


cdef void find_moments(number* rows, Py_ssize_t count, Py_ssize_t width, double* mean, double* variance) noexcept:
    """Two passes, since the mean of the squares less the square of the mean loses the variance of large values."""
    cdef Py_ssize_t row, i
    cdef double deviation
    for i in range(width):
        mean[i] = variance[i] = 0
    for row in range(count):
        for i in range(width):
            mean[i] += rows[row * width + i]
    for i in range(width):
        mean[i] /= count
    for row in range(count):
        for i in range(width):
            deviation = rows[row * width + i] - mean[i]
            variance[i] += deviation * deviation
    for i in range(width):
        variance[i] /= count


cdef cnp.ndarray normalized(cnp.ndarray rows, object statistic, double epsilon, double limit):
    cdef cnp.ndarray out = new_array(FLOAT32, rows.ndim, rows.shape)
    cdef cnp.ndarray scales = new_array(FLOAT64, rows.ndim - 1, rows.shape + 1)
    cdef Py_ssize_t i, width = cnp.PyArray_SIZE(scales)
    cdef cnp.ndarray means = doubles(statistic, "mean", width), variances = doubles(statistic, "var", width)
    for i in range(width):
        (<double*>scales.data)[i] = 1 / sqrt((<double*>variances.data)[i] + epsilon)
    if cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT32:
        scale_rows(<float*>rows.data, out, means, scales, limit)
    elif cnp.PyArray_TYPE(rows) == cnp.NPY_FLOAT64:
        scale_rows(<double*>rows.data, out, means, scales, limit)
    else:
        scale_rows(<uint8_t*>rows.data, out, means, scales, limit)
    return out


cdef void scale_rows(number* rows, cnp.ndarray out, cnp.ndarray means, cnp.ndarray scales, double limit) noexcept:
    cdef Py_ssize_t row, i, width = cnp.PyArray_SIZE(scales)
    cdef double* mean = <double*>means.data
    cdef double* scale = <double*>scales.data
    cdef float* target = <float*>out.data
    cdef double value
    for row in range(out.shape[0]):
        for i in range(width):
            value = (rows[row * width + i] - mean[i]) * scale[i]
            target[row * width + i] = <float>(-limit if value < -limit else limit if value > limit else value)
