# A tree of sums in one array. With `count` leaves, that of position `p` is at `count + p`, and the children of node `i`
# are `2 * i` and `2 * i + 1`. A sum is always made afresh from its children, so no error of rounding builds up.

from libc.stdint cimport int64_t

from spacecodec._os.platform cimport prefetch


cdef inline void sum_all(double* sums, Py_ssize_t count) noexcept:
    cdef Py_ssize_t node
    for node in range(count - 1, 0, -1):
        sums[node] = sums[2 * node] + sums[2 * node + 1]


cdef inline void set_leaf(double* sums, Py_ssize_t node, double value) noexcept:
    sums[node] = value
    while node > 1:
        value += sums[node ^ 1]
        node >>= 1
        sums[node] = value


cdef inline double sum_before(const double* sums, Py_ssize_t node) noexcept:
    cdef double total = 0
    while node > 1:
        total, node = total + (sums[node - 1] if node & 1 else 0), node >> 1
    return total


cdef inline void find_leaves(const double* sums, Py_ssize_t count, double* masses, int64_t* at, Py_ssize_t n) noexcept:
    """The position at each running sum, and never one with a priority of 0. They go down together to overlap misses."""
    cdef Py_ssize_t i, node, reach = count - 1
    cdef bint goes_right
    for i in range(n):
        at[i] = 1
    while reach:
        reach >>= 1
        for i in range(n):
            node = 2 * at[i]
            if node < 2 * count:
                goes_right = (masses[i] >= sums[node]) & (sums[node + 1] > 0)
                masses[i], at[i] = masses[i] - goes_right * sums[node], node + goes_right
                prefetch(sums + 2 * at[i])
    for i in range(n):
        at[i] -= count
