// What slurmfit's C modules share. They keep no state: all of it is in their arguments.
#pragma once

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "features and models are stored little-endian"
#endif

// An argument for "y*", released when the function returns.
#define BUFFER(name) __attribute__((cleanup(PyBuffer_Release))) Py_buffer name = {0}
#define COUNT(buffer, type) ((buffer).len / (Py_ssize_t)sizeof(type))
#define REQUIRE(condition, message) \
    if (!(condition)) return PyErr_Format(PyExc_ValueError, message)

#define FUNCTION(name) {#name, name, METH_VARARGS, NULL}
#define MODULE(name, ...)                                                                    \
    static PyMethodDef functions[] = {__VA_ARGS__, {0}};                                     \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, #name, .m_methods = functions};      \
    PyMODINIT_FUNC PyInit_##name(void) { return PyModuleDef_Init(&module); }

// Returns where to write, or NULL with an exception set.
static inline float *new_floats(PyObject **bytes, Py_ssize_t count) {
    *bytes = PyBytes_FromStringAndSize(NULL, count * sizeof(float));
    return *bytes ? (float *)PyBytes_AsString(*bytes) : NULL;
}

static inline void insert_in_order(float *ordered, int length, float value) {
    for (; length && ordered[length - 1] > value; length--) ordered[length] = ordered[length - 1];
    ordered[length] = value;
}
