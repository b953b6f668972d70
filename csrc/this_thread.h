// The attributes of `thread` in _hooks/threads.py, whose defaults are all false.
#pragma once

#include <cstring>
#include <utility>

#include "objects.h"

namespace nancheck {

class ThisThread {
 public:
  ThisThread() = default;
  // gevent replaces threading.local with one for each greenlet.
  explicit ThisThread(py::handle local)
      : local_(forever(local)),
        is_per_thread_(!std::strcmp(Py_TYPE(local.ptr())->tp_base->tp_name, "_thread._local")) {}

  // A threading.local is slow to find a thread's dict, so the last one is kept.
  py::object attributes() {
    if (!is_per_thread_) return get(local_, NAME("__dict__"));
    while (last_ != id()) {
      PyObject* const own = get(local_, NAME("__dict__")).release().ptr();
      last_ = id();
      Py_XDECREF(std::exchange(attributes_, own));
    }
    return shared(attributes_);
  }

  // Null if it is false.
  py::object operator[](py::handle name) {
    const py::object value = find(attributes(), name);
    return value && is_true(value) ? value : py::object();
  }

  bool is_per_thread() const { return is_per_thread_; }

  static uint64_t id() { return PyThreadState_GetID(PyThreadState_Get()); }

 private:
  py::handle local_;
  bool is_per_thread_ = false;
  uint64_t last_ = 0;
  PyObject* attributes_ = nullptr;
};

inline ThisThread this_thread;

}  // namespace nancheck
