// Reads and calls Python objects with less work than pybind11's accessors do.
#pragma once

#include <pybind11/pybind11.h>
#include <structmember.h>

#include <chrono>
#include <cstdint>
#include <thread>

// An attribute's name, interned once.
#define NAME(text)                                                      \
  ([] {                                                                 \
    static PyObject* const interned = PyUnicode_InternFromString(text); \
    return pybind11::handle(interned);                                  \
  }())

namespace nancheck {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object shared(py::handle value) { return py::reinterpret_borrow<py::object>(value); }

// For a static: it must outlive the interpreter's shutdown.
inline py::handle forever(py::handle value) { return value.inc_ref(); }

inline int checked(int status) {
  if (status < 0) throw py::error_already_set();
  return status;
}

inline py::object get(py::handle owner, py::handle name) {
  return owned(PyObject_GetAttr(owner.ptr(), name.ptr()));
}

inline bool is_true(py::handle value) { return checked(PyObject_IsTrue(value.ptr())); }

inline bool contains(py::handle container, py::handle item) {
  return checked(PySequence_Contains(container.ptr(), item.ptr()));
}

inline int64_t integer(py::handle value) {
  const int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
  return result;
}

inline py::object id_of(py::handle value) { return owned(PyLong_FromVoidPtr(value.ptr())); }

inline py::object weak(py::handle value) { return owned(PyWeakref_NewRef(value.ptr(), nullptr)); }

// None if it is gone.
inline py::object referent(py::handle reference) {
#if PY_VERSION_HEX >= 0x030D0000
  PyObject* value;
  return checked(PyWeakref_GetRef(reference.ptr(), &value)) ? owned(value) : py::none();
#else
  PyObject* value = PyWeakref_GetObject(reference.ptr());
  if (value == nullptr) throw py::error_already_set();
  return shared(value);
#endif
}

inline py::object vars(py::handle value) {
  return owned(PyObject_GenericGetDict(value.ptr(), nullptr));
}

// Null if the dict has no such key.
inline py::object find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return shared(value);
}

inline void put(py::handle dict, py::handle key, py::handle value) {
  checked(PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr()));
}

inline void append(py::handle list, py::handle item) {
  checked(PyList_Append(list.ptr(), item.ptr()));
}

template <class... Items>
py::object pack(const Items&... items) {
  return owned(PyTuple_Pack(sizeof...(items), items.ptr()...));
}

inline py::object item(py::handle tuple, Py_ssize_t index) {
  PyObject* value = PyTuple_GetItem(tuple.ptr(), index);
  if (value == nullptr) throw py::error_already_set();
  return shared(value);
}

template <class... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* all[] = {arguments.ptr()..., nullptr};
  return owned(PyObject_Vectorcall(function.ptr(), all, sizeof...(arguments), nullptr));
}

template <class... Arguments>
py::object call_method(py::handle self, py::handle name, const Arguments&... arguments) {
  PyObject* all[] = {self.ptr(), arguments.ptr()...};
  return owned(PyObject_VectorcallMethod(name.ptr(), all, 1 + sizeof...(arguments), nullptr));
}

// For the user's code, where a daemon thread may be when the interpreter exits. That ends it by
// unwinding its stack without the GIL, which must not reach a py::object. So it stops here.
inline py::object call_users(py::handle function, py::handle args, py::handle kwargs) {
  struct Trap {
    bool has_returned = false;
    ~Trap() {
      while (!has_returned) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } trap;
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
  trap.has_returned = true;
  return owned(result);
}

inline PyTypeObject* as_type(py::handle type) {
  if (!PyType_Check(type.ptr())) throw py::type_error("expected a class");
  return reinterpret_cast<PyTypeObject*>(type.ptr());
}

// One of a class's `__slots__`, read from its place. The caller answers for the instance's type.
class Slot {
 public:
  Slot() = default;
  Slot(py::handle type, const char* name) : name_(name) {
    const py::object member = type.attr(name);
    if (Py_TYPE(member.ptr()) != &PyMemberDescr_Type) throw py::type_error(name);
    offset_ = reinterpret_cast<PyMemberDescrObject*>(member.ptr())->d_member->offset;
  }

  py::object operator()(py::handle self) const {
    PyObject* value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(self.ptr()) + offset_);
    if (value == nullptr) throw py::attribute_error(name_);
    return shared(value);
  }

 private:
  const char* name_ = nullptr;
  Py_ssize_t offset_ = 0;
};

// `with lock:`, for a threading.RLock.
class Holding {
 public:
  explicit Holding(py::object lock) : lock_(std::move(lock)) {
    call_method(lock_, NAME("acquire"));
  }
  Holding(const Holding&) = delete;
  ~Holding() {
    PyObject* result = PyObject_CallMethodNoArgs(lock_.ptr(), NAME("release").ptr());
    if (result == nullptr) PyErr_WriteUnraisable(lock_.ptr());
    Py_XDECREF(result);
  }

 private:
  py::object lock_;
};

// For a function that the interpreter calls directly, and that must not let a C++ exception out.
template <class Work>
PyObject* for_interpreter(Work work) {
  try {
    return work().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace nancheck
