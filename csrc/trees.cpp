#include "trees.h"

#include <unordered_map>
#include <unordered_set>

#include "tensors.h"

namespace nancheck {
namespace {

// As `_Shape` numbers them.
enum Shape : int64_t { kAtom = 1, kIterator, kSequence, kDict, kDataclass, kObject };

struct {
  py::handle outline_of, attributes_of;
  int64_t max_depth, max_objects, item_bytes;
} trees;

struct Outline {
  explicit Outline(py::handle value) {
    const py::object found = call(trees.outline_of, py::type::handle_of(value));
    shape = integer(item(found, 0));
    is_simple = is_true(item(found, 1));
  }

  int64_t shape;
  bool is_simple;  // an atom that can be shared, or no more than its `__dict__` and items
};

bool is_plain_atom(py::handle value) {
  PyObject* object = value.ptr();
  return object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyFloat_CheckExact(object) || PyUnicode_CheckExact(object);
}

class Search {
 public:
  Search(bool objects, int64_t limit) : objects_(objects), limit_(limit) {}

  void visit(py::handle value, int64_t room) {
    if (is_plain_atom(value) || PyList_GET_SIZE(found.ptr()) >= limit_) return;
    if (py::isinstance(value, torch.tensor_type)) return append(found, value);
    const Outline outline(value);
    const bool is_crowded = static_cast<int64_t>(entered_.size()) > trees.max_objects;
    if (outline.shape == kAtom || outline.shape == kIterator || room == 0 ||
        (outline.shape == kObject && (!objects_ || is_crowded)) ||
        !entered_.insert(value.ptr()).second) {
      return;
    }
    for (const py::handle child : children(value, outline)) visit(child, room - 1);
  }

  py::list found;

 private:
  // None of a dict subclass's own methods run.
  static py::object children(py::handle value, const Outline& outline) {
    if (outline.shape == kSequence) return shared(value);
    if (outline.shape == kDict && PyODict_Check(value.ptr())) {
      py::list values;
      for (const py::handle key : owned(PyODict_Type.tp_iter(value.ptr()))) {
        if (const py::object child = find(value, key)) values.append(child);
      }
      return std::move(values);
    }
    if (outline.shape == kDict) return owned(PyDict_Values(value.ptr()));
    if (outline.is_simple) return owned(PyDict_Values(vars(value).ptr()));
    return owned(PyDict_Values(py::dict(call(trees.attributes_of, value)).ptr()));
  }

  const bool objects_;
  const int64_t limit_;
  std::unordered_set<PyObject*> entered_;
};

// Copies the arguments of a call that takes only data. Each function returns null on meeting
// anything else, which is left to the tape.
class DataCopier {
 public:
  DataCopier(py::handle known, int64_t room, int64_t small_bytes, bool shares)
      : known_(known), room_(room), small_bytes_(small_bytes), shares_(shares) {}

  py::object copy(py::handle value, int64_t depth, bool in_object) {
    if (is_plain_atom(value)) return shared(value);
    if (const auto done = done_.find(value.ptr()); done != done_.end()) return done->second;
    if (depth == trees.max_depth) return {};
    py::object result;
    if (py::type::handle_of(value).is(torch.tensor_type)) {
      result = tensor(value, in_object);
    } else if (PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr())) {
      result = sequence(value, depth + 1, in_object);
    } else if (PyDict_CheckExact(value.ptr())) {
      result = py::dict();
      if (!fill(result, value, depth + 1, in_object)) return {};
    } else if (!py::isinstance(value, torch.tensor_type)) {
      result = object(value, depth + 1, in_object);
    }
    if (result) done_[value.ptr()] = result;
    return result;
  }

  int64_t bytes = 0;

 private:
  bool has_room(int64_t size) { return (bytes += size) <= room_; }

  py::object tensor(py::handle value, bool in_object) {
    const py::object id = id_of(value);
    for (const py::handle ids : known_) {
      if (contains(ids, id)) return {};
    }
    if (is_true(get(value, NAME("requires_grad")))) return {};
    const dlpack::Tensor description = describe(value);
    const int64_t size = description.type_bits / 8;
    int64_t count = 1, extent = 1;
    for (int d = 0; d < description.ndim; ++d) {
      count *= description.sizes[d];
      extent += (description.sizes[d] - 1) * description.strides[d];
    }
    const bool is_cache = in_object && count * size > small_bytes_;
    if ((count && !description.data) || (is_cache && !shares_) || !has_room(count * size))
      return {};
    if (is_cache) return get(value, NAME("data"));
    if (count && !is_stored(value, description, extent * size)) return {};
    return call_method(value, NAME("clone"));
  }

  py::object sequence(py::handle value, int64_t depth, bool in_object) {
    py::list items;
    int64_t atoms = 0;
    for (const py::handle child : value) {
      const py::object copied = copy(child, depth, in_object);
      if (!copied) return {};
      atoms += copied.is(child);
      items.append(copied);
    }
    if (!has_room(atoms * trees.item_bytes)) return {};
    if (PyTuple_CheckExact(value.ptr())) return py::tuple(items);
    return std::move(items);
  }

  bool fill(py::handle target, py::handle source, int64_t depth, bool in_object) {
    PyObject *key, *child;
    for (Py_ssize_t position = 0; PyDict_Next(source.ptr(), &position, &key, &child);) {
      const py::object name = shared(key), copied = copy(shared(child), depth, in_object);
      if (!copied) return false;
      put(target, name, copied);
    }
    return true;
  }

  py::object object(py::handle value, int64_t depth, bool in_object) {
    const Outline outline(value);
    if (outline.is_simple && outline.shape == kAtom) return shared(value);
    if (!outline.is_simple || ++objects_ > trees.max_objects) return {};
    if (outline.shape == kDict) return ordered_dict(value, depth, in_object);
    const py::object attributes = vars(value);
    if (!is_true(attributes)) return shared(value);
    // A class may have a `__new__` of the user's. The one type in C that comes here has none.
    PyTypeObject* const type = Py_TYPE(value.ptr());
    const newfunc make = (type->tp_flags & Py_TPFLAGS_HEAPTYPE ? &PyBaseObject_Type : type)->tp_new;
    const py::object result = owned(make(type, py::tuple().ptr(), nullptr));
    done_[value.ptr()] = result;  // it may refer to itself
    const bool is_inside = in_object || outline.shape == kObject;
    return fill(vars(result), attributes, depth, is_inside) ? result : py::object();
  }

  // Such as the output of an encoder in transformers.
  py::object ordered_dict(py::handle value, int64_t depth, bool in_object) {
    const py::object result =
        owned(PyODict_Type.tp_new(Py_TYPE(value.ptr()), py::tuple().ptr(), nullptr));
    done_[value.ptr()] = result;
    for (const py::handle key : owned(PyODict_Type.tp_iter(value.ptr()))) {
      const py::object child = find(value, key);
      const py::object copied = child ? copy(child, depth, in_object) : child;
      if (!copied) return {};
      checked(PyODict_SetItem(result.ptr(), key.ptr(), copied.ptr()));
    }
    return fill(vars(result), vars(value), depth, in_object) ? result : py::object();
  }

  const py::handle known_;
  const int64_t room_, small_bytes_;
  const bool shares_;
  int64_t objects_ = 0;
  std::unordered_map<PyObject*, py::object> done_;
};

// Compares addresses, and so reads none of the objects themselves.
bool hold_just(const py::list& dicts, const py::list& values) {
  Py_ssize_t next = 0;
  const auto is_next = [&](PyObject* value) {
    return next < PyList_GET_SIZE(values.ptr()) && PyList_GET_ITEM(values.ptr(), next++) == value;
  };
  for (const py::handle dict : dicts) {
    PyObject* value;
    if (PyDict_CheckExact(dict.ptr())) {
      for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, nullptr, &value);) {
        if (!is_next(value)) return false;
      }
    } else {
      for (const py::handle other : call_method(dict, NAME("values"))) {
        if (!is_next(other.ptr())) return false;
      }
    }
  }
  return next == PyList_GET_SIZE(values.ptr());
}

}  // namespace

py::list tensors_in(py::handle tree, bool objects, int64_t limit) {
  Search search(objects, limit);
  if (PyTuple_CheckExact(tree.ptr())) {
    for (const py::handle value : py::reinterpret_borrow<py::tuple>(tree)) {
      search.visit(value, trees.max_depth);
    }
  } else {
    search.visit(tree, trees.max_depth);
  }
  return search.found;
}

py::object copy_data(py::handle args, py::handle kwargs, py::handle known, int64_t room,
                     int64_t small_bytes, bool shares) {
  try {
    DataCopier copier(known, room, small_bytes, shares);
    const py::object first = copier.copy(args, 0, false);
    const py::object second = first ? copier.copy(kwargs, 0, false) : first;
    if (second) return pack(pack(first, second), py::int_(copier.bytes));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;  // some tensors refuse to be described
  }
  return py::none();
}

void define_trees(py::module_& module) {
  module.def("attach_trees", [](py::handle outline_of, py::handle attributes_of, int64_t max_depth,
                                int64_t max_objects, int64_t item_bytes) {
    trees = {forever(outline_of), forever(attributes_of), max_depth, max_objects, item_bytes};
  });
  module.def("tensors_in", tensors_in, py::arg("tree"), py::arg("objects") = false,
             py::arg("limit") = INT64_MAX);
  module.def("copy_data", copy_data);
  module.def("hold_just", hold_just);
}

}  // namespace nancheck
