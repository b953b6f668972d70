#include "glances.h"

#include "cpu/scan.h"
#include "faults.h"
#include "tensors.h"
#include "this_thread.h"
#include "trees.h"

namespace nancheck {
namespace {

struct {
  py::handle type;
  int64_t small_bytes = 0;
  Slot modules, containers, mark, questions, answers, count, names, known, room, readers, traffic;
} routines;

// Only one routine is allowed at a time, on one thread. The address is never followed.
struct {
  const void* routine = nullptr;
  uint64_t thread = 0;
  int64_t calls = 0, done = 0;
  bool is_running = false;
} allowed;

uint64_t mix(uint64_t mark, uint64_t more) {
  return (mark ^ more) * 0x9E3779B97F4A7C15 + (mark >> 32);
}

uint64_t address(PyObject* value) { return reinterpret_cast<uintptr_t>(value); }

uint64_t mix_items(uint64_t mark, PyObject* items) {
  if (PyList_CheckExact(items)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items); ++i) {
      mark = mix(mark, address(PyList_GET_ITEM(items, i)));
    }
  } else if (PyDict_Check(items)) {
#if PY_VERSION_HEX < 0x030C0000
    mark = mix(mark, reinterpret_cast<PyDictObject*>(items)->ma_version_tag);
#else
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(items, &position, &key, &value);) {
      mark = mix(mix(mark, address(key)), address(value));
    }
#endif
  }
  return mix(mark, 1);
}

// It changes with the attributes of these modules, and with the items of these lists and dicts.
int64_t fingerprint(const py::list& references, const py::list& containers) {
  uint64_t mark = 0;
  for (const py::handle reference : references) {
    const py::object module = referent(reference);
    mark = module.is_none() ? mix(mark, 0) : mix_items(mark, vars(module).ptr());
  }
  for (const py::handle items : containers) mark = mix_items(mark, items.ptr());
  return static_cast<int64_t>(mark >> 1);
}

bool is_plainly_finite(py::handle tree) {
  const py::list tensors = tensors_in(tree);
  for (const py::handle tensor : tensors) {
    const std::optional<Layout> layout = readable_layout(tensor, dlpack::kHost);
    if (!layout || layout->dtype == Dtype::kFloat16) return false;
    if (!is_true(get(tensor, NAME("is_leaf")))) return false;
    Record found;
    without_gil_if_long(&*layout, 1, [&] { cpu::scan(&*layout, 1, &found); });
    if (found.nonfinite != 0) return false;
  }
  return !tensors.empty();
}

py::tuple answers_to(const py::tuple& questions) {
  const py::tuple answers(questions.size());
  for (size_t i = 0; i < questions.size(); ++i) answers[i] = call(item(questions, i));
  return answers;
}

bool is_like_the_last(py::handle routine, py::handle args, py::handle kwargs) {
  const py::object names = routines.names(routine);
  if (PyTuple_GET_SIZE(args.ptr()) != integer(routines.count(routine)) ||
      PyDict_GET_SIZE(kwargs.ptr()) != PyTuple_Size(names.ptr())) {
    return false;
  }
  for (const py::handle name : py::tuple(names)) {
    if (!find(kwargs, name)) return false;
  }
  if (!answers_to(routines.questions(routine)).equal(routines.answers(routine))) return false;
  return fingerprint(routines.modules(routine), routines.containers(routine)) ==
         integer(routines.mark(routine));
}

// What `_Traffic.enter` and `run_outermost` do around a call that is recorded.
class Running {
 public:
  explicit Running(py::handle routine)
      : traffic_(routines.traffic(routine)),
        me_(owned(PyLong_FromUnsignedLong(PyThread_get_thread_ident()))),
        thread_(this_thread.attributes()) {
    if (++allowed.done == 2) py::setattr(routine, NAME("outlived_a_call"), Py_True);
    checked(PySet_Add(item(traffic_, 0).ptr(), me_.ptr()));
    put(item(traffic_, 1), me_, routine);
    put(thread_, NAME("busy"), Py_True);
    allowed.is_running = true;
  }
  Running(const Running&) = delete;
  ~Running() {
    if (allowed.thread == ThisThread::id()) allowed.is_running = false;
    if (PyDict_SetItem(thread_.ptr(), NAME("busy").ptr(), Py_False) < 0 ||
        PySet_Discard(PyTuple_GET_ITEM(traffic_.ptr(), 0), me_.ptr()) < 0 ||
        PyDict_DelItem(PyTuple_GET_ITEM(traffic_.ptr(), 1), me_.ptr()) < 0) {
      PyErr_Clear();  // a call inside has left already
    }
  }

 private:
  const py::object traffic_, me_, thread_;
};

void allow(py::handle routine, int64_t calls) {
  if (!py::type::handle_of(routine).is(routines.type)) throw py::type_error("not a routine");
  if (this_thread.is_per_thread()) allowed = {routine.ptr(), ThisThread::id(), calls};
}

void attach(py::handle type, int64_t small_bytes) {
  routines = {forever(type),    small_bytes,         {type, "modules"}, {type, "containers"},
              {type, "mark"},   {type, "questions"}, {type, "answers"}, {type, "count"},
              {type, "names"},  {type, "known"},     {type, "room"},    {type, "readers"},
              {type, "traffic"}};
}

}  // namespace

bool is_glancing() { return allowed.is_running && allowed.thread == ThisThread::id(); }

py::object glance_at(py::handle routine, py::handle function, py::handle args, py::handle kwargs) {
  const auto is_allowed = [&] {
    return allowed.routine == routine.ptr() && allowed.thread == ThisThread::id() &&
           allowed.done < allowed.calls;
  };
  if (!is_allowed()) return {};
  py::object data, random, output;
  try {
    if (!is_like_the_last(routine, args, kwargs)) return {};
    const int64_t room = integer(routines.room(routine));
    data = copy_data(args, kwargs, routines.known(routine), room, routines.small_bytes, true);
    random = answers_to(routines.readers(routine));
  } catch (py::error_already_set& error) {
    contain(error, NAME("beginning a call"));
    return {};
  }
  if (data.is_none() || !is_allowed()) return {};  // another thread may have begun a replay
  try {
    const Running running(routine);
    output = call_users(function, args, kwargs);
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    call_users(get(routine, NAME("record")), pack(data, random, py::none(), error.value()), {});
    throw;
  }
  if (this_thread[NAME("early_log")] || is_true(get(routine, NAME("uses_threads"))) ||
      !is_plainly_finite(output)) {
    call_users(get(routine, NAME("record")), pack(data, random, output, py::none()), {});
  }
  return output;
}

void define_glances(py::module_& module) {
  module.def("attach_glances", attach);
  module.def("allow_glances", allow);
  module.def("end_glances", [] { allowed = {}; });
  module.def("fingerprint", fingerprint);
  module.def("is_plainly_finite", is_plainly_finite);
}

}  // namespace nancheck
