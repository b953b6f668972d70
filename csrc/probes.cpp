#include "probes.h"

#include "faults.h"
#include "glances.h"
#include "records.h"
#include "this_thread.h"
#include "trees.h"

namespace nancheck {
namespace {

struct {
  py::handle in_python, runner_type, plain_call, override, tables;
  py::handle backward_number, frame_callback;
  int64_t max_rewound = 0;
  Slot module, outermost, compiled, watches, spacing, is_among_few, is_stock, routine;
  Slot call, log, visits, attributes, passes_by, wrapped, differentiable, side_inputs, reads_few;
  Slot part;
} probes;

descrgetfunc get_unwatched_in_python = nullptr;

bool in_backward() { return integer(call(probes.backward_number)) != -1; }

// The Python way keeps its work from Dynamo and from the user's dispatch modes.
bool is_observed() { return has_dispatch_modes() || !call(probes.frame_callback).is_none(); }

// Code that shares or copies a module's __dict__ shares its probe, so `Module.__call__`'s frame is
// asked. That is slow, and needless while only the module and this call refer to either.
bool is_being_called(py::handle probe, py::handle module) {
  if (module.is_none()) return false;
  if (Py_REFCNT(probe.ptr()) == 2) {
    const py::object attributes = vars(module);
    if (Py_REFCNT(attributes.ptr()) == 2 && find(attributes, probes.override).is(probe))
      return true;
  }
  PyObject* locals = PyEval_GetLocals();
  if (locals == nullptr) throw py::error_already_set();
  return PyDict_Check(locals) && find(locals, NAME("self")).is(module);
}

// `Probe.attributes_of`.
py::object attributes_of(py::handle probe, py::handle module) {
  if (is_true(probes.is_stock(probe))) return get(module, NAME("training"));
  const py::object all = vars(module);
  const py::dict attributes;
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(all.ptr(), &position, &name, &value);) {
    if (checked(PySet_Contains(probes.tables.ptr(), name))) continue;
    const py::object key = shared(name), own = shared(value);
    const bool is_rewound = (PyList_CheckExact(value) || PyDict_CheckExact(value)) &&
                            PyObject_Size(value) <= probes.max_rewound;
    put(attributes, key, is_rewound ? call_method(own, NAME("copy")) : own);
  }
  return attributes;
}

// `Runner._begin_visit`. Null if the visit goes unrecorded.
py::object begin_visit(py::handle runner, py::handle module, py::handle args, py::handle kwargs) {
  const py::object log = probes.log(runner), visits = probes.visits(runner);
  try {
    if (is_full(log) || in_backward()) return {};
    const py::object earlier = find(visits, module);
    const int64_t number = earlier ? integer(earlier) + 1 : 1;
    put(visits, module, py::int_(number));
    const py::object visit = new_visit(probes.call(runner), module, number);
    const py::tuple named = kwargs ? py::tuple(owned(PyDict_Values(kwargs.ptr()))) : py::tuple();
    add_inputs(log, visit, tensors_in(owned(PySequence_Concat(args.ptr(), named.ptr()))),
               probes.side_inputs(runner));
    return visit;
  } catch (py::error_already_set& error) {
    contain(error, NAME("recording a module's inputs"));
    return {};
  }
}

// `Runner.leave`.
void leave(py::handle runner, py::handle visit, py::handle output, int64_t spacing) {
  try {
    const py::list tensors = tensors_in(output);
    bool has_graph = false;
    for (const py::handle tensor : tensors) has_graph |= !is_true(get(tensor, NAME("is_leaf")));
    const bool follows =
        has_graph &&
        integer(call_method(probes.differentiable(runner), NAME("__next__"))) % spacing == 0;
    for (const py::handle tensor : tensors)
      add_output(probes.log(runner), visit, tensor, follows, false);
  } catch (py::error_already_set& error) {
    contain(error, NAME("recording a module's outputs"));
  }
}

// `_stands_aside`, for the calls that come in numbers.
bool stands_aside(py::handle watches) {
  if (this_thread[NAME("replaying")] || !in_backward()) return bool(this_thread[NAME("busy")]);
  for (const py::handle watch : watches) {
    const py::object step = get(watch, NAME("step"));
    if (!step.is_none()) count_gradient(get(step, NAME("log")));
  }
  return true;
}

py::object call_probe(py::handle probe, py::handle args, py::handle kwargs) {
  const auto in_python = [&] {
    return call_users(owned(PyMethod_New(probes.in_python.ptr(), probe.ptr())), args, kwargs);
  };
  const py::object module = referent(probes.module(probe));
  if (!is_being_called(probe, module)) return in_python();
  const auto function = [&] {
    const py::object compiled = probes.compiled(probe);
    return compiled.is_none() ? get(module, probes.plain_call) : compiled;
  };
  const auto run = [&] { return call_users(function(), args, kwargs); };

  if (is_glancing()) return run();
  const py::object watches = probes.watches(probe);
  if (!is_true(watches)) return in_python();
  const py::object runner = this_thread[NAME("runner")];
  if (!runner) {
    if (stands_aside(watches)) return run();
    const py::object callee = function(), named = kwargs ? shared(kwargs) : py::dict();
    if (py::object output = glance_at(probes.routine(probe), callee, args, named)) return output;
    return call_users(probes.outermost(probe), pack(probe, module, callee, args, named), {});
  }
  if (!py::type::handle_of(runner).is(probes.runner_type) || !is_true(probes.passes_by(runner))) {
    return in_python();
  }
  const py::object part = probes.part(runner);
  if (is_true(part) && contains(part, id_of(module))) return in_python();
  const bool is_spared = is_true(probes.reads_few(runner)) && !is_true(probes.is_among_few(probe));
  const int64_t spacing = is_spared ? 0 : integer(probes.spacing(probe));
  if (spacing != 0 && (is_true(probes.wrapped(runner)) || is_observed())) return in_python();
  const py::object attributes = probes.attributes(runner);
  if (!find(attributes, module)) put(attributes, module, attributes_of(probe, module));
  if (spacing == 0) return run();

  const py::object visit = begin_visit(runner, module, args, kwargs), output = run();
  if (visit) leave(runner, visit, output, spacing);
  return output;
}

void take_over(py::handle probe, py::handle runner, py::handle thread, py::handle plain_call,
               py::handle override, py::handle tables, py::handle backward_number,
               py::handle frame_callback, int64_t max_rewound) {
  if (!PyFrozenSet_Check(tables.ptr())) throw py::type_error("expected a frozenset");
  this_thread = ThisThread(thread);
  probes = {forever(probe.attr("__call__")),
            forever(runner),
            forever(plain_call),
            forever(override),
            forever(tables),
            forever(backward_number),
            forever(frame_callback),
            max_rewound,
            {probe, "module"},
            {probe, "_outermost"},
            {probe, "compiled"},
            {probe, "watches"},
            {probe, "spacing"},
            {probe, "is_among_few"},
            {probe, "_is_stock"},
            {probe, "routine"},
            {runner, "call"},
            {runner, "log"},
            {runner, "visits"},
            {runner, "attributes"},
            {runner, "passes_by"},
            {runner, "_wrapped"},
            {runner, "_differentiable"},
            {runner, "_side_inputs"},
            {runner, "_reads_few"},
            {runner, "part"}};
  as_type(probe)->tp_call = [](PyObject* self, PyObject* args, PyObject* kwargs) {
    return for_interpreter([&] { return call_probe(self, args, kwargs); });
  };
}

bool is_empty_dict(const py::object& value) {
  return value && PyDict_Check(value.ptr()) && PyDict_GET_SIZE(value.ptr()) == 0;
}

// `UnwatchedCalls.__get__` has nothing to do for a module with no buffers and no children.
void take_over_unwatched(py::handle type) {
  get_unwatched_in_python = as_type(type)->tp_descr_get;
  as_type(type)->tp_descr_get = [](PyObject* self, PyObject* module, PyObject* owner) {
    return for_interpreter([&]() -> py::object {
      if (module != nullptr && module != Py_None && get(self, NAME("on_call")).is_none()) {
        const py::object attributes = vars(module);
        if (is_empty_dict(find(attributes, NAME("_buffers"))) &&
            is_empty_dict(find(attributes, NAME("_modules")))) {
          return py::none();
        }
      }
      return owned(get_unwatched_in_python(self, module, owner));
    });
  };
}

}  // namespace

void define_probes(py::module_& module) {
  module.def("take_over_probes", take_over);
  module.def("take_over_unwatched", take_over_unwatched);
}

}  // namespace nancheck
