#include "python/capture/guards.h"

#include <torch/csrc/autograd/python_variable.h>

#include "aten/device/device.h"
#include "ir/text.h"
#include "python/capture/constants.h"
#include "python/cpython.h"
#include "python/interruptions.h"

namespace tarry::python::capture {
namespace {

constexpr const char* kChanged = "has changed";

}  // namespace

std::unique_ptr<Match> Guards::check(const py::list& roots) {
  for (size_t i = 0; i < queries_.size(); ++i) {
    if (is_same_constant(queries_[i].first().ptr(), queries_[i].second.ptr())) continue;
    differs(-1, kChanged, static_cast<int>(i));
    return nullptr;
  }
  // A finalizer could change what has been checked already.
  const CollectorPause pause;
  nodes_[0].object = roots.ptr();
  ++checks_;
  if (!check_weak_roots()) return nullptr;
  if (usual_ && usual_->had_sharding == trace::LazyStorage::any_is_sharded) {
    if (std::unique_ptr<Match> match = run(*usual_)) return match;
  }
  usual_.reset();
  return run(everything_);
}

std::unique_ptr<Match> Guards::run(const Plan& plan) {
  std::vector<py::object> held;
  auto match = std::make_unique<Match>();
  if (!check_nodes(plan, held) || !check_aliasing(plan) || !check_tensors(plan, *match))
    return nullptr;
  if (usual_) {
    match = with_compared_tensors(plan, *match);
    if (!match) return nullptr;
  } else {
    plan_next_checks(*match);
  }
  for (const int node : exposed_) match->objects.append(py::handle(nodes_[node].object));
  return match;
}

bool Guards::differs(int node, const char* what, int read) {
  difference_ = {node, read, what};
  return false;
}

bool Guards::check_weak_roots() {
  for (const auto& [node, reference] : weak_roots_) {
    if (cpython::referent_of(reference.ptr()) == nullptr) return differs(node, "was replaced");
  }
  return true;
}

bool Guards::check_nodes(const Plan& plan, std::vector<py::object>& held) {
  size_t compared = 0;
  for (const auto& [ranges, index] : plan.steps) {
    if (!plan.snapshot.matches(std::exchange(compared, ranges), ranges)) return false;
    Node& node = nodes_[index];
    if (Py_TYPE(node.object) != node.type) return differs(index, kChanged);
    const uint64_t version = node.has_version ? cpython::version_of(node.object) : 0;
    if (version != 0 && version == node.version) continue;
    node.version = 0;
    if (!check_reads(index, held)) return false;
    node.version = version;
  }
  return plan.snapshot.matches(compared, plan.snapshot.size());
}

bool Guards::check_reads(int index, std::vector<py::object>& held) {
  const Node& node = nodes_[index];
  for (uint32_t r = node.first_read; r < node.end_read; ++r) {
    Read& read = reads_[r];
    const Location& at = read.location;
    bool holds = false;
    if (at.place == Place::Count) {
      list_elements(node.object, elements_);
      holds = std::ssize(elements_) == at.index;
    } else if (read.expect == Expect::Measure) {
      holds = measure(node.object, at.place) == at.index;
    } else {
      py::object value =
          at.place == Place::ItemOfClass
              ? load(node.object,
                     {Place::Item, 0, py::reinterpret_borrow<py::object>(nodes_[at.index].object),
                      at.hash})
              : load(node.object, at, elements_);
      read.found = value.ptr();
      holds = read.expect == Expect::Constant ? is_same_constant(read.found, read.constant.ptr())
              : read.expect == Expect::Signs  ? has_same_signs(read.found, read.constant.ptr())
                                              : read.found != nullptr;
      if (holds && read.expect == Expect::NewNode) {
        Node& bound = nodes_[read.node];
        holds = !usual_ || !bound.is_compared || bound.object == read.found;
        bound.object = read.found;
      }
      if (at.place == Place::Gradient && value) held.push_back(std::move(value));
    }
    if (!holds) return differs(index, kChanged, static_cast<int>(r));
  }
  return true;
}

bool Guards::check_aliasing(const Plan& plan) {
  for (const auto& [holder, r] : plan.known_reads) {
    if (reads_[r].found != nodes_[reads_[r].node].object) return differs(holder, kChanged, r);
  }
  const char* const shared = "is now the same object as another that the call uses";
  std::vector<std::pair<PyObject*, int>> moved;
  for (const auto& [ranges, i] : plan.steps) {
    if (nodes_[i].object == nodes_[i].planned) continue;
    moved.emplace_back(nodes_[i].object, i);
    const auto other = addresses_.find(nodes_[i].object);
    if (other != addresses_.end() && nodes_[other->second].object == other->first)
      return differs(i, shared);
  }
  std::ranges::sort(moved);
  const auto twin = std::ranges::adjacent_find(moved, {}, &std::pair<PyObject*, int>::first);
  return twin == moved.end() || differs(twin->second, shared);
}

bool Guards::describe_tensors(const Plan& plan, Match& described, aten::CallKey::Words& words,
                              std::vector<int>* owners) {
  words.clear();
  described.tensors.reserve(plan.tensors.size());
  for (const TensorGuard& guard : plan.tensors) {
    PyObject* const object = nodes_[guard.node].object;
    const at::Tensor& tensor = THPVariable_Unpack(object);
    if (is_tape_argument(tensor) != (guard.argument >= 0))
      return differs(guard.node, "is on another device, or another kind of tensor");
    if (guard.has_no_hooks && tensor.requires_grad() && has_hooks(object, untraced_codes_.ptr()))
      return differs(guard.node, "has a gradient hook");
    describe(tensor, guard.with_values, words);
    if (owners != nullptr) owners->resize(words.size(), guard.node);
    if (guard.argument >= 0) described.tensors.add(object);
  }
  described.storages.emplace(described.tensors.all(), sees_offsets_);
  size_t argument = 0;
  for (const TensorGuard& guard : plan.tensors) {
    if (guard.argument >= 0) described.storages->add_to(words, argument++);
    if (owners != nullptr) owners->resize(words.size(), guard.node);
  }
  return true;
}

bool Guards::check_tensors(const Plan& plan, Match& described) {
  try {
    if (!describe_tensors(plan, described, words_, nullptr)) return false;
  } catch (const c10::Error&) {
    return differs(0, "uses a tensor whose storage has been resized");
  }
  if (words_ == plan.tensor_words) return true;
  const size_t word = std::ranges::mismatch(words_, plan.tensor_words).in1 - words_.begin();
  return differs(word_owners_[std::min(word, word_owners_.size() - 1)],
                 "has another shape, type or layout, or on the CPU other values");
}

// Null if a tensor that was described has come to share a storage with one that was not.
std::unique_ptr<Match> Guards::with_compared_tensors(const Plan& plan,
                                                     const Match& described) const {
  std::vector<PyObject*> arguments = plan.arguments;
  for (const TensorGuard& guard : plan.tensors) {
    if (guard.argument >= 0) arguments[guard.argument] = nodes_[guard.node].object;
  }
  auto match = std::make_unique<Match>();
  match->tensors.reserve(arguments.size());
  for (PyObject* const each : arguments) match->tensors.add(each);
  aten::Storages& storages = match->storages.emplace(match->tensors.all(), plan.storages);
  size_t next = 0;
  for (const TensorGuard& guard : plan.tensors) {
    if (guard.argument < 0) continue;
    const aten::Storages::Storage& own = described.storages->all[described.storages->of[next++]];
    if (plan.compared_storages.contains(own.first->storage().unsafeGetStorageImpl()))
      return nullptr;
    storages.all[storages.of[guard.argument]].start = own.start;
  }
  return match;
}

void Guards::bump_versions(const Match& match) const {
  for (const int argument : written_arguments_)
    match.tensors.all()[argument].unsafeGetTensorImpl()->bump_version();
}

std::string Guards::name_of(std::span<const Origin> origins, int node, const Location* location,
                            int depth) {
  constexpr int kMaxDepth = 48;
  if (depth > kMaxDepth) return "...";
  const Origin& origin = origins[node];
  if (location == nullptr) {
    return origin.label ? *origin.label
                        : name_of(origins, origin.holder, &origin.location, depth + 1);
  }
  std::string name = name_of(origins, node, nullptr, depth + 1);
  const py::object& key = location->key;
  switch (location->place) {
    case Place::Item:
    case Place::Index:
    case Place::Element: {
      if (!key) return name;
      bool is_attribute = origin.holder >= 0 && (origin.location.place == Place::Variables ||
                                                 origin.location.place == Place::ThreadVariables);
      for (const std::string_view table : {"._modules", "._parameters", "._buffers"}) {
        if (!name.ends_with(table)) continue;
        name.erase(name.rfind('.'));
        is_attribute = true;
      }
      if (!py::isinstance<py::str>(key) || !(is_attribute || name.empty()))
        return concat(name, '[', utf8(py::repr(key)), ']');
      return concat(name, name.empty() ? "" : ".", utf8(key));
    }
    case Place::MaxLength:
    case Place::Field: return key ? concat(name, '.', utf8(key)) : name;
    case Place::Gradient: return name + ".grad";
    default: return name;
  }
}

std::string Guards::difference() const {
  const auto [node, read, what] = difference_;
  if (node < 0) return concat('`', utf8(queries_.at(read).first.attr("__name__")), "()` ", what);
  const Location* const location = read < 0 ? nullptr : &reads_[read].location;
  const trace::Site site = read < 0 ? origins_[node].site : reads_[read].site;
  std::string text = concat('`', name_of(origins_, node, location), "` ", what);
  if (site == trace::kNoSite) return text;
  return concat(text, " (read at ", aten::tracer().frontend().describe(site), ')');
}

}  // namespace tarry::python::capture
