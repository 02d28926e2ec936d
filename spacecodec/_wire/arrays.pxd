# NumPy's C API, as far as its own .pxd leaves it out or gets its reference counts wrong for us.

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF


cdef extern from "numpy/arrayobject.h":
    # Both steal the reference to `dtype`.
    object _new_from_descr "PyArray_NewFromDescr"(
        void* subtype, cnp.dtype dtype, int ndim, const cnp.npy_intp* dims, void* strides, void* data, int flags,
        void* source)
    object _from_any "PyArray_FromAny"(object value, cnp.dtype dtype, int least, int most, int flags, void* context)
    object new_scalar "PyArray_Scalar"(const void* data, cnp.dtype dtype, void* base)
    char array_type "PyArray_Type"


cdef inline const char* scalar_data(object scalar) noexcept:
    """The value of a numeric NumPy scalar, which follows the object's header as in numpy/arrayscalars.h."""
    return <const char*><PyObject*>scalar + sizeof(PyObject)


cdef inline char* data_of(object array) noexcept:
    return cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef inline object new_array(cnp.dtype dtype, int ndim, const cnp.npy_intp* dims):
    Py_INCREF(dtype)
    return _new_from_descr(&array_type, dtype, ndim, dims, NULL, NULL, 0, NULL)


cdef inline object new_view(
    cnp.dtype dtype, int ndim, const cnp.npy_intp* dims, cnp.npy_intp* strides, char* data, object owner
):
    """A writable array over `data`, which keeps `owner` alive. Without `strides` it is C-contiguous."""
    Py_INCREF(dtype)
    array = _new_from_descr(&array_type, dtype, ndim, dims, strides, data, cnp.NPY_ARRAY_CARRAY, NULL)
    cnp.set_array_base(<cnp.ndarray>array, owner)
    return array


cdef inline object cast(object array, cnp.dtype dtype):
    """`array` as an aligned, C-contiguous array of `dtype`, whatever that loses."""
    if cnp.PyArray_Check(array) and (<cnp.ndarray>array).descr is dtype and cnp.PyArray_ISCARRAY_RO(array):
        return array
    Py_INCREF(dtype)
    return _from_any(array, dtype, 0, 0, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST, NULL)
