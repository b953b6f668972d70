// nancheck._C, and the kernels' part of it. Its interface is described in nancheck/_C.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "cpu/isa.h"
#include "cpu/scale.h"
#include "cpu/scan.h"
#include "cuda/launcher.h"
#include "faults.h"
#include "glances.h"
#include "probes.h"
#include "records.h"
#include "tensors.h"
#include "trees.h"

namespace nancheck {
namespace {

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

py::buffer_info rows_of(const py::buffer& array, bool writable) {
  py::buffer_info memory = array.request(writable);
  if (memory.ndim == 2 && memory.item_type_is_equivalent_to<double>() &&
      memory.shape[1] == kRecordFields && memory.strides[1] == sizeof(double) &&
      (memory.shape[0] <= 1 || memory.strides[0] == sizeof(Record))) {
    return memory;
  }
  throw py::value_error("Rows needs a contiguous float64 array with " +
                        std::to_string(kRecordFields) + " columns");
}

py::tuple fold(const py::buffer& array) {
  const py::buffer_info memory = rows_of(array, false);
  const auto* records = static_cast<const Record*>(memory.ptr);
  py::list spoiled;
  double nan = 0, absmax = 0, squares = 0, norm = 0;
  for (py::ssize_t i = 0; i < memory.shape[0]; ++i) {
    if (records[i].nonfinite != 0) spoiled.append(i);
    nan += records[i].nan;
    absmax = std::max(absmax, records[i].absmax);
    norm = std::max(norm, records[i].norm);
  }
  // In units of the largest, since a square could leave the range.
  if (norm > 0 && norm < kInfinity) {
    for (py::ssize_t i = 0; i < memory.shape[0]; ++i) {
      squares += (records[i].norm / norm) * (records[i].norm / norm);
    }
    norm *= std::sqrt(squares);
  }
  return py::make_tuple(spoiled, nan != 0, absmax, norm);
}

class Rows {
 public:
  explicit Rows(const py::buffer& array) : memory_(rows_of(array, true)) {}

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
    count_bytes(&*layout, 1);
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
    count_bytes(batch.layouts.data(), batch.size());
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
    count_bytes(batch.layouts.data(), batch.size());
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
  module.def("instruction_sets", [] {
    py::dict missing;
    for (const cpu::Isa& isa : cpu::all_isas()) missing[py::str(isa.name)] = isa.missing;
    return missing;
  });
  module.def("instruction_set", [] { return cpu::current_isa().name; });
  module.def("select_instruction_set", cpu::select_isa);
  module.def("unscalable", unscalable);
  module.def("measure", measure);
  module.def("fold", fold);
  module.def("bytes_read", [] { return bytes_read.load(); });
  define_tensors(module);
  define_faults(module);
  define_trees(module);
  define_records(module);
  define_glances(module);
  define_probes(module);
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
