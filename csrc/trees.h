// Finds and copies the tensors in whatever modules take and return: see _capture/trees.py.
#pragma once

#include "objects.h"

namespace nancheck {

py::list tensors_in(py::handle tree, bool objects = false, int64_t limit = INT64_MAX);

py::object copy_data(py::handle args, py::handle kwargs, py::handle known, int64_t room,
                     int64_t small_bytes, bool shares);

void define_trees(py::module_& module);

}  // namespace nancheck
