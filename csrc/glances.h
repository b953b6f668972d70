// The calls of a model that is generating: see _hooks/glances.py.
#pragma once

#include "objects.h"

namespace nancheck {

// Calls `function`, and returns its result. Null, with no call, if that must be recorded.
py::object glance_at(py::handle routine, py::handle function, py::handle args, py::handle kwargs);

// Whether this thread is inside such a call, where probes have nothing to do.
bool is_glancing();

void define_glances(py::module_& module);

}  // namespace nancheck
