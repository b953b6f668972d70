// nancheck._C: the only file that knows Python. Its interface is described in nancheck/_C.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/isa.h"
#include "cpu/scale.h"
#include "cpu/scan.h"
#include "cpu/threads.h"
#include "cuda/launcher.h"
#include "dlpack_abi.h"

namespace py = pybind11;

namespace nancheck {
namespace {

// Below this a scan takes about a microsecond, and winning the GIL back can take milliseconds.
constexpr int64_t kReleaseGilBytes = 64 * 1024;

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
struct Torch {
  const dlpack::ExchangeTable* exchange = nullptr;
  py::handle tensor_type, parameter_type, storage_type;
  Method untyped_storage, storage_offset, is_neg, is_conj, nbytes;
} torch;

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

dlpack::Tensor describe(py::handle tensor) {
  dlpack::Tensor description{};
  if (torch.exchange->describe(tensor.ptr(), &description) != 0) throw py::error_already_set();
  return description;
}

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

    const int parts = dlpack::parts_of(description);
    if (layout->data == nullptr || torch.is_neg(tensor).ptr() == Py_True ||
        (parts == 2 && torch.is_conj(tensor).ptr() == Py_True)) {
      return std::nullopt;
    }
    const py::object storage = torch.untyped_storage(tensor);
    if (!py::isinstance(storage, torch.storage_type)) return std::nullopt;
    const auto offset = py::cast<int64_t>(torch.storage_offset(tensor)) * parts;
    const auto stored = py::cast<int64_t>(torch.nbytes(storage));
    if ((offset + layout->extent()) * size_of(layout->dtype) > stored) return std::nullopt;
    return layout;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;  // sparse, nested, meta and vmap tensors refuse to be described
  }
}

std::optional<Layout> readable_layout(py::handle tensor, dlpack::Device device) {
  return readable_layout_if(tensor, [device](const auto& found) { return found.device == device; });
}

std::vector<int64_t> unscalable(const py::sequence& tensors) {
  const auto is_real = [](const auto& found) { return dlpack::parts_of(found) == 1; };
  std::vector<int64_t> indices;
  int64_t index = 0;
  for (const py::handle tensor : py::tuple(tensors)) {
    const std::optional<Layout> layout = readable_layout_if(tensor, is_real);
    if (!layout || !layout->scalable()) indices.push_back(index);
    ++index;
  }
  return indices;
}

template <class Work>
void without_gil_if_long(const Layout* layouts, int64_t count, Work work) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < count; ++i) bytes += layouts[i].bytes();
  std::optional<py::gil_scoped_release> released;
  if (bytes >= kReleaseGilBytes) released.emplace();
  work();
}

py::object measure(py::handle tensor) {
  const std::optional<Layout> layout = readable_layout(tensor, dlpack::kHost);
  if (!layout) return py::none();
  Record found;
  without_gil_if_long(&*layout, 1, [&] { cpu::scan(&*layout, 1, &found); });
  if (found.numel >= 0x1p53) return py::none();
  const auto whole = [](double count) { return static_cast<int64_t>(count); };
  return py::make_tuple(found.min, found.max, found.absmax, whole(found.nonfinite),
                        whole(found.nan), whole(found.posinf), whole(found.neginf),
                        whole(found.zeros), found.absmin, found.norm, whole(found.numel));
}

// One layout for each tensor; an empty one stands in for each that is declined.
struct Batch {
  template <class Accepts>
  Batch(const py::sequence& sequence, dlpack::Device device, Accepts accepts) : tensors(sequence) {
    layouts.reserve(tensors.size());
    for (const py::handle tensor : tensors) {
      std::optional<Layout> layout = readable_layout(tensor, device);
      if (!layout || !accepts(*layout)) {
        declined.push_back(size());
        layout.emplace().count = 0;
      }
      layouts.push_back(*layout);
    }
  }

  int64_t size() const { return static_cast<int64_t>(layouts.size()); }

  // Threads must not race for shared memory, so then the tensors take turns.
  int64_t scalable_together() const { return any_overlap(layouts) ? 1 : size(); }

  py::tuple tensors;  // keeps them alive while the GIL is released
  std::vector<Layout> layouts;
  std::vector<int64_t> declined;
};

void require_rows(int64_t first, int64_t count, int64_t rows) {
  if (first >= 0 && first <= rows - count) return;
  throw py::index_error(std::to_string(count) + " rows from slot " + std::to_string(first) +
                        " do not fit a table of " + std::to_string(rows));
}

class Rows {
 public:
  explicit Rows(const py::buffer& array) : memory_(array.request(/*writable=*/true)) {
    if (memory_.ndim != 2 || !memory_.item_type_is_equivalent_to<double>() ||
        memory_.shape[1] != kRecordFields || memory_.strides[1] != sizeof(double) ||
        (memory_.shape[0] > 1 && memory_.strides[0] != sizeof(Record))) {
      throw py::value_error("Rows needs a contiguous float64 array with " +
                            std::to_string(kRecordFields) + " columns");
    }
  }

  bool write(int64_t slot, py::handle tensor) {
    Record* row = rows(slot, 1);
    const std::optional<Layout> layout = readable_layout(tensor, dlpack::kHost);
    if (layout) without_gil_if_long(&*layout, 1, [&] { cpu::scan(&*layout, 1, row); });
    return layout.has_value();
  }

  std::vector<int64_t> write_many(int64_t first_slot, const py::sequence& tensors) {
    const Batch batch(tensors, dlpack::kHost, [](const Layout&) { return true; });
    Record* first_row = rows(first_slot, batch.size());
    without_gil_if_long(batch.layouts.data(), batch.size(),
                        [&] { cpu::scan(batch.layouts.data(), batch.size(), first_row); });
    return batch.declined;
  }

  std::vector<int64_t> scale_many(const py::sequence& tensors, double factor) {
    const Batch batch(tensors, dlpack::kHost,
                      [](const Layout& layout) { return layout.scalable(); });
    Record* first_row = rows(0, batch.size());
    const int64_t together = batch.scalable_together();
    without_gil_if_long(batch.layouts.data(), batch.size(), [&] {
      for (int64_t i = 0; i < batch.size(); i += together) {
        cpu::scale(&batch.layouts[i], together, factor, first_row + i);
      }
    });
    return batch.declined;
  }

 private:
  Record* rows(int64_t first, int64_t count) const {
    require_rows(first, count, memory_.shape[0]);
    return static_cast<Record*>(memory_.ptr) + first;
  }

  py::buffer_info memory_;
};

// A launch blocks while the stream's queue is full, so like torch's it gives up the GIL.
class CudaLauncher {
 public:
  CudaLauncher(const py::object& scratch, uintptr_t stream)
      : scratch_(scratch), device_(device_of(scratch)), launcher_(start(stream)) {}

  bool write(py::handle records, int64_t slot, py::handle tensor, double factor) {
    const std::optional<Layout> layout = readable_layout(tensor, device_);
    if (!layout || !cuda::can_read(*layout) || (factor != 1 && !layout->scalable()) ||
        !launcher_.is_current()) {
      return false;
    }
    Record* row = rows(records, slot, 1);
    const py::gil_scoped_release released;
    if (factor == 1) {
      launcher_.scan(&*layout, 1, row);
    } else {
      cuda::Factor only_recorded;
      only_recorded.value = factor;
      only_recorded.stores = false;
      launcher_.scale(&*layout, 1, only_recorded, row);
    }
    return true;
  }

  std::vector<int64_t> scan(py::handle records, int64_t first_slot, const py::sequence& tensors) {
    const Batch batch(tensors, device_, cuda::can_read);
    Record* first_row = rows(records, first_slot, batch.size());
    const py::gil_scoped_release released;
    launcher_.scan(batch.layouts.data(), batch.size(), first_row);
    return batch.declined;
  }

  std::vector<int64_t> scale(py::handle records, const py::sequence& tensors, py::handle number,
                             bool records_known) {
    const Batch batch(tensors, device_, [](const Layout& layout) {
      return layout.scalable() && cuda::can_read(layout);
    });
    Record* first_row = rows(records, 0, batch.size());
    cuda::Factor factor = factor_of(number);
    factor.records_known = records_known;
    const int64_t together = batch.scalable_together();
    const py::gil_scoped_release released;
    for (int64_t i = 0; i < batch.size(); i += together) {
      launcher_.scale(&batch.layouts[i], together, factor, first_row + i);
    }
    return batch.declined;
  }

 private:
  static dlpack::Device device_of(py::handle tensor) {
    if (!py::type::handle_of(tensor).is(torch.tensor_type)) {
      throw py::type_error("CudaLauncher needs a plain tensor as its scratch memory");
    }
    return describe(tensor).device;
  }

  Layout doubles(py::handle tensor) const {
    const std::optional<Layout> layout = readable_layout(tensor, device_);
    if (layout && layout->dtype == Dtype::kFloat64 && layout->scalable()) return *layout;
    throw py::value_error("CudaLauncher needs contiguous float64 tensors on its own device");
  }

  cuda::Launcher start(uintptr_t stream) const {
    const Layout scratch = doubles(scratch_);
    if (scratch.bytes() < cuda::kScratchBytes || reinterpret_cast<uintptr_t>(scratch.data) % 16) {
      throw py::value_error("CudaLauncher needs CUDA_SCRATCH_BYTES of aligned scratch memory");
    }
    const py::gil_scoped_release released;
    return {std::max(device_.index, 0), reinterpret_cast<void*>(stream), scratch.data};
  }

  Record* rows(py::handle records, int64_t first, int64_t count) const {
    const Layout layout = doubles(records);
    require_rows(first, count, layout.count / kRecordFields);
    return reinterpret_cast<Record*>(layout.data) + first;
  }

  cuda::Factor factor_of(py::handle number) const {
    if (py::isinstance<py::float_>(number)) return {nullptr, false, number.cast<double>()};
    const std::optional<Layout> layout = readable_layout(number, device_);
    if (layout && layout->count == 1 && size_of(layout->dtype) >= 4) {
      return {layout->data, layout->dtype == Dtype::kFloat64};
    }
    throw py::value_error("the factor must be a float, or one float32 or float64 on the device");
  }

  py::object scratch_;
  dlpack::Device device_;
  cuda::Launcher launcher_;
};

}  // namespace
}  // namespace nancheck

PYBIND11_MODULE(_C, module) {
  using namespace nancheck;
  module.def("attach", attach);
  module.def("instruction_sets", [] {
    py::dict missing;
    for (const cpu::Isa& isa : cpu::all_isas()) missing[py::str(isa.name)] = isa.missing;
    return missing;
  });
  module.def("instruction_set", [] { return cpu::current_isa().name; });
  module.def("select_instruction_set", cpu::select_isa);
  module.def("unscalable", unscalable);
  module.def("measure", measure);
  py::class_<Rows>(module, "Rows", py::module_local())
      .def(py::init<const py::buffer&>())
      .def("write", &Rows::write)
      .def("write_many", &Rows::write_many)
      .def("scale_many", &Rows::scale_many);

  const cuda::Build cuda_build = cuda::build();
  module.attr("CUDA_MISSING") = cuda_build.missing;
  module.attr("CUDA_ARCHITECTURES") = cuda_build.architectures;
  module.attr("CUDA_RUNTIME_VERSION") = cuda_build.runtime_version;
  module.attr("CUDA_SCRATCH_BYTES") = cuda::kScratchBytes;
  module.def("cuda_driver_version", cuda::driver_version);
  py::class_<CudaLauncher>(module, "CudaLauncher", py::module_local())
      .def(py::init<const py::object&, uintptr_t>())
      .def("write", &CudaLauncher::write)
      .def("scan", &CudaLauncher::scan)
      .def("scale", &CudaLauncher::scale);
}
