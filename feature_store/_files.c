// Single facts about an open file. Building os.fstat's result takes three times as long as the system call.

#include "buffers.h"

#include <sys/stat.h>

static int read_status(PyObject *args, struct stat *status) {
    int descriptor;
    if (!PyArg_ParseTuple(args, "i", &descriptor)) return 0;
    return !fstat(descriptor, status) || PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *is_deleted(PyObject *self, PyObject *args) {
    struct stat status;
    return read_status(args, &status) ? PyBool_FromLong(!status.st_nlink) : NULL;
}

static PyObject *modified_at(PyObject *self, PyObject *args) {
    struct stat status;
    if (!read_status(args, &status)) return NULL;
    return PyFloat_FromDouble(status.st_mtim.tv_sec + 1e-9 * status.st_mtim.tv_nsec);
}

MODULE(_files, FUNCTION(is_deleted), FUNCTION(modified_at))
