#include "tensors.h"

#include <string>

#include "cpu/threads.h"

namespace nancheck {
namespace {

void attach(py::handle tensor_type, py::handle parameter_type, py::handle storage_type,
            uintptr_t parallel_for) {
  const py::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* exchange = static_cast<const dlpack::ExchangeTable*>(
      PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  if (exchange == nullptr) throw py::error_already_set();
  if (exchange->major != dlpack::kMajorVersion || exchange->describe == nullptr) {
    throw std::runtime_error("this torch speaks DLPack " + std::to_string(exchange->major) +
                             ", and the kernels were written for DLPack 1");
  }
  torch = {exchange,
           tensor_type.inc_ref(),
           parameter_type.inc_ref(),
           storage_type.inc_ref(),
           {tensor_type, "untyped_storage"},
           {tensor_type, "storage_offset"},
           {tensor_type, "is_neg"},
           {tensor_type, "is_conj"},
           {storage_type, "nbytes"}};
  cpu::set_parallel_for(reinterpret_cast<cpu::ParallelFor>(parallel_for));
}

py::list gradients_of(const py::iterable& parameters) {
  py::list gradients;
  for (const py::handle parameter : parameters) {
    const py::object gradient = get(parameter, NAME("grad"));
    if (!gradient.is_none()) gradients.append(gradient);
  }
  return gradients;
}

}  // namespace

dlpack::Tensor describe(py::handle tensor) {
  dlpack::Tensor description{};
  if (torch.exchange->describe(tensor.ptr(), &description) != 0) throw py::error_already_set();
  return description;
}

bool is_stored(py::handle tensor, const dlpack::Tensor& description, int64_t bytes) {
  const py::object storage = torch.untyped_storage(tensor);
  if (!py::isinstance(storage, torch.storage_type)) return false;
  const int64_t offset = integer(torch.storage_offset(tensor)) * (description.type_bits / 8);
  return offset + bytes <= integer(torch.nbytes(storage));
}

// Torch holds the generator's mutex while it makes the result, which before Python 3.12 may collect
// garbage. A finalizer could then hand the GIL to a thread that keeps it and waits for that mutex.
static py::object generator_state(py::handle generator) {
  const py::object read = generator.attr("get_state");
  const bool was_collecting = PyGC_Disable();
  PyObject* state = PyObject_CallNoArgs(read.ptr());
  if (was_collecting) PyGC_Enable();
  if (!state) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(state);
}

void define_tensors(py::module_& module) {
  module.def("attach", attach);
  module.def("gradients_of", gradients_of);
  module.def("generator_state", generator_state);
}

}  // namespace nancheck
