// Tells a replayed model's call whether any of its thousands of attributes was replaced. In Python
// that would be a fifth of a small step, as each value is touched to count a reference to it.
#include <cstdint>
#include <vector>

#include "common/host/python.h"

// For each of a list of dicts: its size, and the addresses of its values. For ctypes.PyDLL, which
// holds the GIL and raises what CPython reports.
extern "C" [[gnu::visibility("default")]] PyObject* torch_ext_identities(PyObject* dicts) {
  thread_local std::vector<intptr_t> buffer;
  std::vector<intptr_t>& words = buffer;
  words.clear();
  const ptrdiff_t count = PyList_Size(dicts);
  if (count < 0) return nullptr;
  for (ptrdiff_t index = 0; index < count; ++index) {
    PyObject *dict = PyList_GetItem(dicts, index), *value;
    ptrdiff_t left = PyDict_Size(dict), place = 0;
    if (left < 0) return nullptr;
    words.push_back(left);
    while (left-- > 0 && PyDict_Next(dict, &place, nullptr, &value)) {
      words.push_back(reinterpret_cast<intptr_t>(value));
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                   words.size() * sizeof(intptr_t));
}
