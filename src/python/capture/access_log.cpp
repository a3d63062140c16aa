#include "python/capture/access_log.h"

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/python_variable.h>

#include "aten/device/device.h"
#include "ir/text.h"
#include "python/capture/constants.h"
#include "python/cpython.h"
#include "trace/tape/dry_run.h"

namespace tarry::python::capture {
namespace {

// Listing so many objects takes about as long as tracing an instruction.
constexpr size_t kListedPerStep = 8;

trace::Site this_line() { return aten::tracer().frontend().current_site(); }

[[noreturn]] void refuse_at(const std::string& why, trace::Site site) {
  if (site == trace::kNoSite) throw trace::CaptureRefused(why);
  throw trace::CaptureRefused(concat(why, " at ", aten::tracer().frontend().describe(site)));
}

// A guard of the old value would then fail at the next call, and at every one after it.
bool would_never_repeat(PyObject* before, PyObject* after, Rules& rules) {
  if (before == nullptr || after == nullptr || before == Py_None || after == Py_None) return false;
  if (!THPVariable_Check(before) || !THPVariable_Check(after)) return rules.is_constant(before);
  const at::Tensor& old = THPVariable_Unpack(before);
  const at::Tensor& now = THPVariable_Unpack(after);
  return is_tape_argument(old) && is_tape_argument(now) && old.sizes() != now.sizes();
}

}  // namespace

void refuse_here(const std::string& why) { refuse_at(why, this_line()); }

AccessLog::AccessLog(Rules& rules, const py::list& roots) : rules_(rules) {
  read_contents(add_node(roots.ptr(), {.label = "the call"}));
}

int AccessLog::node_of(PyObject* object) {
  if (const auto known = numbers_.find(object); known != numbers_.end()) return known->second;
  if (rules_.is_constant(object)) return kNotOld;
  if (PyType_Check(object) || PyModule_Check(object)) return add_weak_root(object);
  guard_class(Py_TYPE(object));
  // The collector does not list a container of constants. What a tuple holds is checked by itself.
  if (PyObject_GC_IsTracked(object) == 0 || PyTuple_CheckExact(object) ||
      new_addresses_.contains(object) || find_young_objects(object)) {
    return kNotOld;
  }
  // A method is found through its class, which is guarded, and a kernel through the dispatcher.
  if (PyFunction_Check(object)) return add_weak_root(object);
  refuse_here(concat("it uses a ", Py_TYPE(object)->tp_name, " that no guard reaches"));
}

// Notes all of them if `wanted` is null.
bool AccessLog::find_young_objects(PyObject* wanted) {
  if (is_finished_) return false;
  static const py::handle objects_of_generation = standard("gc", "get_objects");
  const py::list young = objects_of_generation(0);
  spend(young.size() / kListedPerStep);
  PyObject** const first = PySequence_Fast_ITEMS(young.ptr());
  PyObject** const last = first + young.size();
  PyObject** const marker = std::find(first, last, marker_.ptr());
  if (marker == last) refuse_here("the garbage collector ran while it was traced");
  PyObject** const found = wanted == nullptr ? marker : std::find(marker, last, wanted);
  new_addresses_.insert(found, last);
  return found != last;
}

void AccessLog::spend(size_t steps) {
  steps_ += steps;
  if (steps_ > kMaxSteps) refuse_here("it runs too much Python to be traced");
}

std::string AccessLog::name_of(int node) const { return Guards::name_of(guards->origins_, node); }

void AccessLog::label(PyObject* object, std::string name) {
  if (const auto known = numbers_.find(object); known != numbers_.end())
    guards->origins_[known->second].label = std::move(name);
}

int AccessLog::add_node(PyObject* object, Guards::Origin origin) {
  const auto node = static_cast<int>(nodes_.size());
  numbers_.emplace(object, node);
  nodes_.push_back({borrowed(object)});
  guards->origins_.push_back(std::move(origin));
  guard_class(Py_TYPE(object));
  if (rules_.kind_of(Py_TYPE(object)) == Kind::Singleton) {
    guards->held_.push_back(borrowed(object));
    read_measure(node, Place::Address);
  }
  // A call with the wrong arguments raises before the function has a frame.
  if (PyFunction_Check(object))
    read(object, field_at(offsetof(PyFunctionObject, func_code), "__code__"));
  // The interpreter takes a bound method apart without an instruction for it.
  if (PyMethod_Check(object)) {
    read(object, field_at(offsetof(PyMethodObject, im_func), "__func__"));
    read(object, field_at(offsetof(PyMethodObject, im_self), "__self__"));
  }
  return node;
}

void AccessLog::guard_class(PyTypeObject* type) {
  if (PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) == 0)
    add_weak_root(reinterpret_cast<PyObject*>(type));
}

// A class has a new version after any change to its attributes, or to those of a base.
int AccessLog::add_weak_root(PyObject* object) {
  if (const auto known = numbers_.find(object); known != numbers_.end()) return known->second;
  const int node = add_node(object, {.label = rules_.name_of(object)});
  guards->weak_roots_.emplace_back(node, py::weakref(py::handle(object)));
  if (!PyType_Check(object)) return node;
  cpython::find_in_class(reinterpret_cast<PyTypeObject*>(object), py::str("__class__").ptr());
  if (measure(object, Place::ClassVersion) == 0)
    refuse_here(concat("the class `", name_of(node), "` has been changed too often to be guarded"));
  read_measure(node, Place::ClassVersion);
  return node;
}

void AccessLog::pin(PyObject* object) {
  const int node = numbers_.at(object);
  if (std::exchange(nodes_[node].is_pinned, true)) return;
  guards->weak_roots_.emplace_back(node, py::weakref(py::handle(object)));
  read_measure(node, Place::Address);
}

void AccessLog::add_kept(PyObject* object, const std::string& name) {
  if (rules_.is_constant(object)) return;
  if (PyType_Check(object)) {
    add_weak_root(object);
  } else if (const auto known = numbers_.find(object); known != numbers_.end()) {
    read_measure(known->second, Place::Address);
  } else {
    add_node(object, {.label = name});
  }
}

void AccessLog::add_held(const py::object& object, const std::string& name) {
  if (!is_old(object.ptr())) guards->held_.push_back(object);
  add_kept(object.ptr(), name);
}

bool AccessLog::is_same_value(PyObject* a, PyObject* b) {
  return a == b || (b != nullptr && rules_.is_constant(b) && is_same_constant(a, b));
}

AccessLog::Access& AccessLog::add_access(int node, Location location, py::object before) {
  if (++accesses_ > kMaxAccesses)
    refuse_here(
        concat("it reads more than ", kMaxAccesses, " values, such as `", name_of(node), '`'));
  return nodes_[node].accesses.emplace_back(Access{std::move(location), std::move(before)});
}

AccessLog::Access& AccessLog::access_to(int node, const Location& location) {
  Node& holder = nodes_[node];
  if (location.key && location.place != Place::Field) {
    if (!holder.items) holder.items = py::dict();
    if (PyObject* const known = PyDict_GetItem(holder.items.ptr(), location.key.ptr()))
      return holder.accesses[PyLong_AsSize_t(known)];
    holder.items[location.key] = holder.accesses.size();
  } else {
    for (Access& each : holder.accesses) {
      if (each.location.place == location.place && each.location.index == location.index)
        return each;
    }
  }
  return add_access(node, location, load(holder.object.ptr(), location));
}

void AccessLog::guard(int node, Access& access, bool may_vary) {
  PyObject* const value = access.before.ptr();
  if (std::exchange(access.is_read, true)) {
    access.may_vary &= may_vary;
    return;
  }
  access.read_at = this_line();
  if (value == nullptr) return;
  if (rules_.is_constant(value)) {
    access.may_vary = may_vary && is_numeric(value);
  } else if (PyType_Check(value)) {
    add_weak_root(value);
  } else if (!is_old(value)) {
    access.binds = add_node(value, {node, access.location, {}, access.read_at});
  }
}

py::object AccessLog::read(PyObject* holder, const Location& location, bool may_vary) {
  const int node = node_of(holder);
  if (node == kNotOld || (location.place == Place::Index && nodes_[node].first_element))
    return load(holder, location);
  Access& access = access_to(node, location);
  py::object value = load(holder, location);
  // A replay's dry step comes before the call's writes are repeated, and would not see this one.
  const bool is_dry = stepped_tensors_ && location.place != Place::Gradient;
  if (access.is_written && !is_dry) return value;
  // A variable's methods may set it, and the end of the call shows whether they have reset it.
  if (location.place == Place::ContextValue && access.is_read) return value;
  if (!is_same_value(value.ptr(), access.before.ptr()))
    refuse_change(node, &location, access.is_written ? access.written_at : this_line());
  const auto is_holder = [&](py::handle group) { return group.ptr() == holder; };
  guard(node, access,
        may_vary && is_dry && !access.is_written &&
            std::any_of(stepped_groups_.begin(), stepped_groups_.end(), is_holder));
  return value;
}

std::optional<Location> AccessLog::item_location(PyObject* key) {
  if (rules_.is_constant(key)) {
    if (const Py_hash_t hash = PyObject_Hash(key); hash != -1)
      return Location{Place::Item, 0, borrowed(key), hash};
    PyErr_Clear();
    return {};
  }
  if (PyType_Check(key) && Py_TYPE(key)->tp_hash == PyType_Type.tp_hash)
    return Location{Place::ItemOfClass, add_weak_root(key), borrowed(key), PyObject_Hash(key)};
  return {};
}

py::object AccessLog::read_item(PyObject* dictionary, PyObject* key, bool may_vary) {
  const int node = node_of(dictionary);
  const std::optional<Location> location = item_location(key);
  if (node != kNotOld && !location) read_contents(node);
  if (!location) return {};
  if (node == kNotOld || nodes_[node].first_element) return load(dictionary, *location);
  return read(dictionary, *location, may_vary);
}

void AccessLog::read_length(int node) {
  if (nodes_[node].first_element) return;
  nodes_[node].has_writes ? read_contents(node) : read_measure(node, Place::Length);
}

void AccessLog::read_measure(int node, Place place) {
  if (nodes_[node].measures[static_cast<size_t>(place)]) return;
  nodes_[node].measures.set(static_cast<size_t>(place));
  Access& access = add_access(node, {place, measure(nodes_[node].object.ptr(), place)}, {});
  access.is_read = access.is_measure = true;
  access.read_at = this_line();
}

void AccessLog::read_contents(int node) {
  Node& holder = nodes_[node];
  if (holder.first_element) return;
  PyObject* const container = holder.object.ptr();
  const bool is_dictionary = PyDict_Check(container);
  std::vector<PyObject*> listed;
  list_elements(container, listed);
  std::vector<py::object> elements;
  for (PyObject* const each : listed) elements.push_back(borrowed(each));
  for (const Access& access : holder.accesses) {
    if (!access.is_written || access.location.place != Place::Item) continue;
    if (!access.before) refuse_change(node, &access.location, access.written_at);
    for (size_t i = 0; i < elements.size(); i += 2) {
      if (is_same_constant(elements[i].ptr(), access.location.key.ptr()))
        elements[i + 1] = access.before;
    }
  }
  Access& count = add_access(node, {Place::Count, std::ssize(elements)}, {});
  count.is_read = count.is_measure = true;
  count.read_at = this_line();
  holder.first_element = holder.accesses.size();
  for (Py_ssize_t i = 0; i < std::ssize(elements); ++i) {
    py::object name = !is_dictionary ? py::int_(i) : py::object();
    if (is_dictionary && i % 2 == 1 && rules_.is_constant(elements[i - 1].ptr()))
      name = elements[i - 1];
    add_access(node, {Place::Element, i, std::move(name)}, elements[i]);
  }
  for (size_t i = 0; i < elements.size(); ++i)
    guard(node, holder.accesses[*holder.first_element + i], false);
  if (!PyODict_Check(container) || PyDict_GET_SIZE(container) < 2) return;
  for (size_t i = 0; i < elements.size(); i += 2) {
    if (!rules_.is_constant(elements[i].ptr()))
      refuse_here(concat("the order of `", name_of(node), "` cannot be guarded"));
  }
  read(container, {Place::Order});
}

void AccessLog::read_tensor(int node) {
  const at::Tensor& tensor = THPVariable_Unpack(nodes_[node].object.ptr());
  const bool is_on_host = aten::is_plain(tensor) && tensor.is_cpu();
  const bool is_stepped = is_on_host && stepped_tensors_;
  std::optional<TensorUse>& use = nodes_[node].tensor;
  if (is_stepped && std::ranges::count(*stepped_tensors_, node) == 0)
    stepped_tensors_->push_back(node);
  if (use && use->is_stepped != is_stepped)
    refuse_here(concat("it uses `", name_of(node), "`, which its optimizer keeps on the CPU,"));
  if (use) return;
  const bool is_subclass = tensor.key_set().has(c10::DispatchKey::Python);
  if (!(aten::is_plain(tensor) || (is_subclass && !tensor.is_cpu())) || tensor.is_nested() ||
      tensor._fw_grad(0).defined())
    refuse_here(concat("it uses `", name_of(node),
                       "`, which is no dense tensor of the device or the CPU,"));
  if (is_on_host && at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.itemsize()) > kMaxHostBytes) {
    refuse_here(concat("it uses `", name_of(node), "`, a CPU tensor of more than 1 MiB,"));
  }
  use = {fingerprint(tensor, !is_stepped), write_count(tensor), is_stepped, false, this_line()};
  tensor_nodes_.push_back(node);
}

void AccessLog::query(PyObject* function) {
  const auto is_same = [&](const auto& each) { return each.first.ptr() == function; };
  if (std::ranges::none_of(guards->queries_, is_same))
    guards->queries_.emplace_back(borrowed(function), borrowed(function)());
}

void AccessLog::write(PyObject* holder, const Location& location, PyObject* value) {
  const int node = node_of(holder);
  if (node == kNotOld) return;
  if (!is_same_value(load(holder, location).ptr(), value)) {
    if (stepped_tensors_) refuse_change(node, &location, this_line());
    if (location.place != Place::Gradient && !first_change)
      first_change = Guards::name_of(guards->origins_, node, &location);
  }
  Access& access = access_to(node, location);
  if (!access.is_written) access.first_write = steps_;
  nodes_[node].has_writes = access.is_written = true;
  access.written_at = this_line();
  access.stored = value;
}

void AccessLog::write_item(PyObject* dictionary, PyObject* key, PyObject* value) {
  const int node = node_of(dictionary);
  if (node == kNotOld) return;
  const std::optional<Location> location = item_location(key);
  // Then a change to the contents is refused at the end.
  if (!location || location->place != Place::Item) return read_contents(node);
  write(dictionary, *location, value);
}

void AccessLog::write_gradients() {
  // Reading a gradient adds to the list.
  for (const int node : std::vector(tensor_nodes_)) {
    PyObject* const leaf = nodes_[node].object.ptr();
    const at::Tensor& tensor = THPVariable_Unpack(leaf);
    if (!tensor.requires_grad()) continue;
    if (!tensor.is_leaf())
      refuse_here(concat("`", name_of(node), "` has a history, and it runs a backward pass"));
    if (has_hooks(leaf, rules_.bytecode.attr("UNTRACED").ptr()))
      refuse_here(concat("`", name_of(node), "` has a gradient hook, and it runs a backward pass"));
    nodes_[node].tensor->has_no_hooks = true;
    const py::object gradient = read(leaf, {Place::Gradient});
    if (gradient && is_old(gradient.ptr())) read_tensor(node_of(gradient.ptr()));
    write(leaf, {Place::Gradient}, nullptr);
  }
}

void AccessLog::enter_optimizer_step(const py::list& groups) {
  stepped_tensors_.emplace();
  stepped_groups_ = groups;
}

std::vector<py::object> AccessLog::leave_optimizer_step() {
  std::vector<py::object> tensors;
  for (const int node : *stepped_tensors_) tensors.push_back(nodes_[node].object);
  stepped_tensors_.reset();
  return tensors;
}

void AccessLog::refuse_change(int node, const Location* location, trace::Site site) const {
  refuse_at(concat("it changes `", Guards::name_of(guards->origins_, node, location), '`'), site);
}

void AccessLog::finish() {
  for (const auto& [function, result] : guards->queries_) {
    if (!is_same_constant(function().ptr(), result.ptr()))
      refuse_here(concat('`', rules_.name_of(function.ptr()), "()` changed during the call"));
  }
  // Settling a write may add a node.
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (nodes_[node].first_element) settle_contents(node);
    settle_accesses(node);
  }
  // A dictionary keeps its keys in the order in which they were first stored.
  std::ranges::stable_sort(writes, {}, &Write::step);
  for (int node = 0; node < std::ssize(nodes_); ++node) add_reads(node);
  settle_tensors();
  // Last, since a gradient gets its Python object when it is first read.
  find_young_objects(nullptr);
  is_finished_ = true;
}

// Only a store into an item that was there can be repeated.
void AccessLog::settle_contents(int node) {
  Node& holder = nodes_[node];
  const Access& count = holder.accesses[*holder.first_element - 1];
  std::vector<PyObject*> elements;
  list_elements(holder.object.ptr(), elements);
  if (std::ssize(elements) != count.location.index) refuse_change(node, nullptr, count.read_at);
  for (size_t i = 0; i < elements.size(); ++i) {
    const Access& element = holder.accesses[*holder.first_element + i];
    const py::object& key = element.location.key;
    PyObject* const stored =
        key && holder.items ? PyDict_GetItem(holder.items.ptr(), key.ptr()) : nullptr;
    Access* const item = stored != nullptr ? &holder.accesses[PyLong_AsSize_t(stored)] : nullptr;
    if (item != nullptr && item->is_written) {
      item->before = element.before;
      item->is_read = true;
    } else if (!is_same_value(elements[i], element.before.ptr())) {
      refuse_change(node, &element.location, count.read_at);
    }
  }
}

void AccessLog::settle_accesses(int node) {
  PyObject* const holder = nodes_[node].object.ptr();
  for (Access& access : nodes_[node].accesses) {
    const Location& at = access.location;
    if (at.place == Place::Count || at.place == Place::Element) continue;
    if (access.is_measure) {
      if (measure(holder, at.place) != at.index) refuse_change(node, nullptr, access.read_at);
    } else if (const py::object after = load(holder, at); access.is_written) {
      settle_write(node, access, after);
    } else if (!is_same_value(after.ptr(), access.before.ptr())) {
      refuse_change(node, &at, access.read_at);
    }
  }
}

void AccessLog::settle_write(int node, Access& access, const py::object& after) {
  if (is_same_value(after.ptr(), access.before.ptr())) return guard(node, access, false);
  const bool is_gradient = access.location.place == Place::Gradient;
  // What lies there is not what the call stored, if another thread or a method has changed it.
  if (!is_gradient &&
      (!after || after.ptr() != access.stored ||
       (access.is_read && would_never_repeat(access.before.ptr(), after.ptr(), rules_)))) {
    refuse_change(node, &access.location, access.written_at);
  }
  writes.push_back({nodes_[node].object, access.location, after, access.first_write});
}

void AccessLog::add_reads(int node) {
  using Expect = Guards::Expect;
  PyObject* const object = nodes_[node].object.ptr();
  std::vector<Guards::Read>& reads = guards->reads_;
  Guards::Node guarded{object, Py_TYPE(object), 0, object, static_cast<uint32_t>(reads.size())};
  guarded.has_version = PyDict_Check(object);
  for (const Access& access : nodes_[node].accesses) {
    if (!access.is_read) continue;
    const Place place = access.location.place;
    guarded.has_version &= place == Place::Item || place == Place::ItemOfClass ||
                           place == Place::Length || place == Place::Count ||
                           place == Place::Element;
    Guards::Read& read =
        reads.emplace_back(Guards::Read{.location = access.location, .site = access.read_at});
    if (place == Place::ItemOfClass) read.location.key = py::object();
    if (access.is_measure) {
      read.expect = Expect::Measure;
    } else if (!access.before || !is_old(access.before.ptr())) {
      read.expect = access.may_vary ? Expect::Signs : Expect::Constant;
      read.constant = access.before;
    } else {
      read.node = numbers_.at(access.before.ptr());
      read.expect = access.binds == read.node ? Expect::NewNode : Expect::KnownNode;
      if (read.expect == Expect::KnownNode)
        guards->everything_.known_reads.emplace_back(node, reads.size() - 1);
    }
  }
  guarded.end_read = reads.size();
  guards->nodes_.push_back(guarded);
  guards->everything_.steps.push_back({0, node});
  if (Location& origin = guards->origins_[node].location; origin.place == Place::ItemOfClass)
    origin.key = py::object();
}

void AccessLog::settle_tensors() {
  // By storage on the CPU: whether an optimizer's step uses it.
  std::unordered_map<const void*, bool> is_stepped;
  for (const int node : tensor_nodes_) {
    const TensorUse& use = *nodes_[node].tensor;
    const at::Tensor& tensor = THPVariable_Unpack(nodes_[node].object.ptr());
    const bool is_argument = is_tape_argument(tensor);
    const bool is_written = write_count(tensor) != use.writes;
    const bool is_shared =
        tensor.is_cpu() &&
        is_stepped.try_emplace(tensor.storage().unsafeGetStorageImpl(), use.is_stepped)
                .first->second != use.is_stepped;
    if (fingerprint(tensor, !use.is_stepped) != use.fingerprint || is_shared ||
        (is_written && !is_argument && !use.is_stepped)) {
      refuse_change(node, nullptr, use.site);
    }
    const int argument = is_argument ? static_cast<int>(arguments.size()) : -1;
    guards->everything_.tensors.push_back({node, !use.is_stepped, argument, use.has_no_hooks});
    if (!is_argument) continue;
    if (is_written) guards->written_arguments_.push_back(argument);
    arguments.push_back(nodes_[node].object);
  }
  guards->sees_offsets_ = sees_offsets;
  guards->untraced_codes_ = rules_.bytecode.attr("UNTRACED");
  Match match;
  if (!guards->describe_tensors(guards->everything_, match, guards->everything_.tensor_words,
                                &guards->word_owners_))
    throw trace::CaptureRefused(guards->difference());
}

std::optional<size_t> AccessLog::expose(PyObject* object) {
  const size_t guarded = nodes_.size();
  const int node = node_of(object);
  // The class of a new object that nothing has looked at, which guards do not have yet.
  for (size_t later = guarded; later < nodes_.size(); ++later) add_reads(static_cast<int>(later));
  if (node == kNotOld) return {};
  std::vector<int>& exposed = guards->exposed_;
  if (const auto known = std::ranges::find(exposed, node); known != exposed.end())
    return known - exposed.begin();
  exposed.push_back(node);
  return exposed.size() - 1;
}

}  // namespace tarry::python::capture
