// Chooses which nodes a check must read again, and for which it can compare memory instead.
#include <torch/csrc/autograd/python_variable.h>

#include "python/capture/guards.h"
#include "python/cpython.h"

namespace tarry::python::capture {
namespace {

// A node that changes twice within so many checks is read at every check from then on.
constexpr uint64_t kRecentChecks = 8;

}  // namespace

// Gives false, and may have added some, unless ranges of memory show all that the node's reads do.
bool Guards::add_ranges(int index, Snapshot& snapshot) const {
  const Node& node = nodes_[index];
  PyObject* const object = node.object;
  const auto* const first = static_cast<const void*>(&object->ob_type);
  if (node.version != 0) {
    // Its class, its length and its version.
    snapshot.add_between(first, cpython::address_of_version(object) + 1);
    return true;
  }
  if (node.has_version) {
    snapshot.add_between(first, reinterpret_cast<PyDictObject*>(object) + 1);
    const std::span<const std::byte> values = cpython::split_values_of(object);
    snapshot.add(values.data(), values.size());
  } else {
    snapshot.add(&object->ob_type);
  }
  const bool is_sequence = PyTuple_Check(object) || PyList_Check(object);
  for (const Read& read :
       std::span(reads_).subspan(node.first_read, node.end_read - node.first_read)) {
    // An equal constant that no guard holds could be freed, and its address reused.
    const bool is_by_address = read.expect != Expect::Constant && read.expect != Expect::Signs;
    if (!is_by_address && read.found != read.constant.ptr()) return false;
    const Place place = read.location.place;
    if (place == Place::Field) {
      snapshot.add(reinterpret_cast<char*>(object) + read.location.index);
    } else if (place == Place::Variables) {
      snapshot.add(cpython::address_of_variables(object));
    } else if (place == Place::ClassVersion) {
      snapshot.add(&reinterpret_cast<PyTypeObject*>(object)->tp_version_tag);
    } else if (place == Place::Count && is_sequence) {
      snapshot.add(&reinterpret_cast<PyVarObject*>(object)->ob_size);
      if (PyList_Check(object)) snapshot.add(&reinterpret_cast<PyListObject*>(object)->ob_item);
      if (Py_SIZE(object) > 0)
        snapshot.add(static_cast<const void*>(PySequence_Fast_ITEMS(object)),
                     Py_SIZE(object) * sizeof(PyObject*));
    } else if (place != Place::Address && place != Place::Element &&
               !(place == Place::Item && node.has_version)) {
      return false;
    }
  }
  return true;
}

// `match` is that of a check of everything, which has just passed.
void Guards::plan_next_checks(const Match& match) {
  Plan plan;
  changes_.resize(nodes_.size());
  std::vector<const TensorGuard*> guard_of(nodes_.size());
  for (const TensorGuard& guard : everything_.tensors) guard_of[guard.node] = &guard;
  std::vector<bool> is_described(nodes_.size());
  for (int i = 0; i < std::ssize(nodes_); ++i) {
    Node& node = nodes_[i];
    Changes& changes = changes_[i];
    const size_t first = plan.snapshot.size();
    bool is_compared = i > 0 && !changes.are_frequent && add_ranges(i, plan.snapshot);
    if (!is_compared) plan.snapshot.truncate(first);
    if (const TensorGuard* const guard = guard_of[i]) {
      is_described[i] =
          !is_compared || guard->has_no_hooks || !add_ranges_of(node.object, plan.snapshot);
    }
    const uint64_t hash = plan.snapshot.hash_from(first);
    if (std::exchange(changes.hash, hash) != hash && changes.has_hash) {
      changes.are_frequent |=
          changes.last_check != 0 && checks_ - changes.last_check <= kRecentChecks;
      changes.last_check = checks_;
    }
    changes.has_hash = true;
    node.is_compared = is_compared;
    if (!is_compared) plan.steps.push_back({plan.snapshot.size(), i});
    if (const auto old = addresses_.find(node.planned);
        node.object != node.planned && old != addresses_.end() && old->second == i)
      addresses_.erase(old);
  }
  for (int i = 0; i < std::ssize(nodes_); ++i) {
    if (std::exchange(nodes_[i].planned, nodes_[i].object) != nodes_[i].object)
      addresses_[nodes_[i].object] = i;
  }
  for (const auto& [holder, read] : everything_.known_reads) {
    if (!nodes_[holder].is_compared || !nodes_[reads_[read].node].is_compared)
      plan.known_reads.emplace_back(holder, read);
  }
  plan_tensors(plan, match, is_described);
  usual_ = std::move(plan);
}

// The tensors on one storage are described together, since their offsets are relative.
void Guards::plan_tensors(Plan& plan, const Match& match, const std::vector<bool>& is_described) {
  const aten::Storages& storages = *match.storages;
  std::vector<bool> has_described(storages.all.size());
  for (const TensorGuard& guard : everything_.tensors) {
    if (guard.argument >= 0 && is_described[guard.node])
      has_described[storages.of[guard.argument]] = true;
  }
  for (const TensorGuard& guard : everything_.tensors) {
    if (guard.argument < 0 ? is_described[guard.node]
                           : has_described[storages.of[guard.argument]]) {
      plan.tensors.push_back(guard);
    } else if (guard.argument >= 0) {
      plan.compared_storages.insert(
          storages.tensors[guard.argument].storage().unsafeGetStorageImpl());
    }
    if (guard.argument >= 0) plan.arguments.push_back(nodes_[guard.node].object);
  }
  plan.storages = storages.layout();
  Match described;
  describe_tensors(plan, described, plan.tensor_words, nullptr);
}

}  // namespace tarry::python::capture
