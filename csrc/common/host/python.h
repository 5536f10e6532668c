// The parts of CPython's stable ABI that are used, so that a build needs no Python headers. They
// are null in a process without Python.
#pragma once

#include <cstddef>

#pragma GCC visibility push(default)
extern "C" {
struct PyObject;

[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int state);

[[gnu::weak]] PyObject* PyBytes_FromStringAndSize(const char* bytes, ptrdiff_t size);
[[gnu::weak]] int PyDict_Next(PyObject* dict, ptrdiff_t* place, PyObject** key, PyObject** value);
[[gnu::weak]] ptrdiff_t PyDict_Size(PyObject* dict);
[[gnu::weak]] PyObject* PyList_GetItem(PyObject* list, ptrdiff_t index);
[[gnu::weak]] ptrdiff_t PyList_Size(PyObject* list);
}
#pragma GCC visibility pop
