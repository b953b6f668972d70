// What the module knows of torch's tensors, without torch's headers.
#pragma once

#include <atomic>
#include <optional>

#include "dlpack_abi.h"
#include "objects.h"

namespace nancheck {

// A method without arguments. It is called for every tensor, so where it is written in C, the
// interpreter is left out. The caller answers for the type of `self`.
class Method {
 public:
  Method() = default;
  Method(py::handle type, const char* name) : method_(py::object(type.attr(name)).release()) {
    if (Py_TYPE(method_.ptr()) != &PyMethodDescr_Type) return;
    const PyMethodDef* definition = reinterpret_cast<PyMethodDescrObject*>(method_.ptr())->d_method;
    if (definition->ml_flags == METH_NOARGS) function_ = definition->ml_meth;
  }

  py::object operator()(py::handle self) const {
    PyObject* result =
        function_ ? function_(self.ptr(), nullptr) : PyObject_CallOneArg(method_.ptr(), self.ptr());
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

 private:
  py::handle method_;
  PyCFunction function_ = nullptr;
};

// These references are never dropped: they must outlive the interpreter's shutdown.
inline struct Torch {
  const dlpack::ExchangeTable* exchange = nullptr;
  py::handle tensor_type, parameter_type, storage_type;
  Method untyped_storage, storage_offset, is_neg, is_conj, nbytes;
} torch;

dlpack::Tensor describe(py::handle tensor);

// Whether the storage holds this many bytes from the tensor's first element on.
bool is_stored(py::handle tensor, const dlpack::Tensor& description, int64_t bytes);

// Nothing unless the tensor's memory holds exactly its values. A pointer alone does not show that:
// subclasses and freed storage have sizes but no data, and lazy negation is not in the data.
template <class Wanted>
std::optional<Layout> readable_layout_if(py::handle tensor, Wanted wanted) {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch.tensor_type) && !type.is(torch.parameter_type)) return std::nullopt;
  try {
    const dlpack::Tensor description = describe(tensor);
    if (!wanted(description)) return std::nullopt;
    std::optional<Layout> layout = dlpack::layout_of(description);
    if (!layout || layout->count == 0) return layout;

    if (layout->data == nullptr || torch.is_neg(tensor).ptr() == Py_True ||
        (dlpack::parts_of(description) == 2 && torch.is_conj(tensor).ptr() == Py_True) ||
        !is_stored(tensor, description, layout->extent() * size_of(layout->dtype))) {
      return std::nullopt;
    }
    return layout;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;  // sparse, nested, meta and vmap tensors refuse to be described
  }
}

inline std::optional<Layout> readable_layout(py::handle tensor, dlpack::Device device) {
  return readable_layout_if(tensor, [device](const auto& found) { return found.device == device; });
}

// Below this a scan takes about a microsecond, and winning the GIL back can take milliseconds.
constexpr int64_t kReleaseGilBytes = 64 * 1024;

inline std::atomic<int64_t> bytes_read{0};

inline int64_t count_bytes(const Layout* layouts, int64_t count) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < count; ++i) bytes += layouts[i].bytes();
  bytes_read.fetch_add(bytes, std::memory_order_relaxed);
  return bytes;
}

template <class Work>
void without_gil_if_long(const Layout* layouts, int64_t count, Work work) {
  const int64_t bytes = count_bytes(layouts, count);
  std::optional<py::gil_scoped_release> released;
  if (bytes >= kReleaseGilBytes) released.emplace();
  work();
}

void define_tensors(py::module_& module);

}  // namespace nancheck
