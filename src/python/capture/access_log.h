// What a traced call has read and written of the objects that are older than it. The reads become
// its guards, and a replay repeats the writes.
//
// An object is old if a read of an old object gave it, and every other must be one that the call
// made. The collector's list of its youngest objects confirms that, so an object that came some
// unforeseen way is refused and not trusted.
//
// Each method throws trace::CaptureRefused where no guard would be enough.
#pragma once

#include <bitset>
#include <deque>
#include <unordered_set>

#include "python/capture/guards.h"
#include "python/capture/rules.h"

namespace tarry::python::capture {

// Throws, with the user's line added to `why`.
[[noreturn]] void refuse_here(const std::string& why);

class AccessLog {
 public:
  static constexpr int kNotOld = -1;
  static constexpr size_t kMaxAccesses = 500'000;
  // Instructions and operands. Signal handlers wait for the end of the tracing.
  static constexpr size_t kMaxSteps = 20'000'000;

  struct Write {
    py::object holder;
    Location location;
    py::object value;  // null for a gradient that is cleared
    size_t step;       // of the first store there
  };

  // The collector must be stopped from now until `finish`.
  AccessLog(Rules& rules, const py::list& roots);

  void spend(size_t steps);

  // Guards the object's class, and gives its node, or kNotOld for a constant or a new object.
  int node_of(PyObject* object);
  bool is_old(PyObject* object) const { return numbers_.contains(object); }
  std::string name_of(int node) const;
  void label(PyObject* object, std::string name);

  // Makes a node of an object that only C code refers to, such as a class.
  int add_weak_root(PyObject* object);
  // Guards that a node stays this very object, which must allow weak references.
  void pin(PyObject* object);
  // Makes a node of an object that an earlier guard keeps alive, such as a class's attribute.
  void add_kept(PyObject* object, const std::string& name);
  // The same for an object that the guards themselves must keep alive.
  void add_held(const py::object& object, const std::string& name);

  // Each gives what lies there, or null. `holder` may be a new object, which needs no guard. If a
  // number `may_vary`, and only an optimizer's step reads it, from a group, only its sign is
  // guarded.
  py::object read(PyObject* holder, const Location& location, bool may_vary = false);
  py::object read_item(PyObject* dictionary, PyObject* key, bool may_vary = false);
  void read_length(int node);
  void read_contents(int node);
  void read_measure(int node, Place place);
  void read_tensor(int node);
  void query(PyObject* function);

  // `value` is about to be stored there.
  void write(PyObject* holder, const Location& location, PyObject* value);
  void write_item(PyObject* dictionary, PyObject* key, PyObject* value);
  // A backward pass is about to start, which may set the gradient of any tensor that was read.
  void write_gradients();

  // Between these two a stock optimizer steps. A replay runs that step dry, so the numbers in its
  // `groups`, and its CPU tensors, may vary. The second gives those tensors.
  void enter_optimizer_step(const py::list& groups);
  std::vector<py::object> leave_optimizer_step();

  // Checks that the call has changed nothing but what `writes` has, and completes `guards`.
  void finish();
  // The place of an old object among a match's, or nothing if the call made it.
  std::optional<size_t> expose(PyObject* object);

  bool sees_offsets = false;
  std::optional<std::string> first_change;  // a variable that it set, if only for a while
  // These are set by `finish`.
  const std::shared_ptr<Guards> guards = std::make_shared<Guards>();
  std::vector<Write> writes;
  std::vector<py::object> arguments;  // of the tape

 private:
  struct Access {
    Location location;
    py::object before;
    int binds = kNotOld;  // the node that this was the first to give
    trace::Site read_at = trace::kNoSite;
    trace::Site written_at = trace::kNoSite;
    bool is_read = false;
    bool is_measure = false;
    bool may_vary = false;
    bool is_written = false;
    const PyObject* stored = nullptr;  // only compared
    size_t first_write = 0;            // in steps
  };

  struct TensorUse {
    aten::CallKey::Words fingerprint;
    int64_t writes = 0;
    bool is_stepped = false;  // on the CPU, and used by an optimizer's step
    bool has_no_hooks = false;
    trace::Site site = trace::kNoSite;
  };

  struct Node {
    py::object object;
    std::vector<Access> accesses;
    py::object items;  // a dictionary from keys to accesses
    std::optional<size_t> first_element;
    std::optional<TensorUse> tensor;
    std::bitset<32> measures;  // by place: whether it has been read
    bool has_writes = false;
    bool is_pinned = false;
  };

  int add_node(PyObject* object, Guards::Origin origin);
  void guard_class(PyTypeObject* type);
  bool find_young_objects(PyObject* wanted);
  bool is_same_value(PyObject* a, PyObject* b);
  Access& access_to(int node, const Location& location);
  Access& add_access(int node, Location location, py::object before);
  void guard(int node, Access& access, bool may_vary);
  std::optional<Location> item_location(PyObject* key);
  [[noreturn]] void refuse_change(int node, const Location* location, trace::Site site) const;

  void settle_contents(int node);
  void settle_accesses(int node);
  void settle_write(int node, Access& access, const py::object& after);
  void settle_tensors();
  void add_reads(int node);

  Rules& rules_;
  std::deque<Node> nodes_;
  std::unordered_map<PyObject*, int>& numbers_ = guards->addresses_;
  std::vector<int> tensor_nodes_;
  std::optional<std::vector<int>> stepped_tensors_;
  py::tuple stepped_groups_;
  size_t accesses_ = 0;
  size_t steps_ = 0;
  bool is_finished_ = false;
  const py::list marker_;  // follows all older objects in the collector's list
  // An address that one new object has had can only go to another.
  std::unordered_set<const PyObject*> new_addresses_;
};

}  // namespace tarry::python::capture
