// The proof that a call would do what a traced one did: all that the traced call read is unchanged.
//
// A *node* is an object that was older than the traced call and can change. A *read* takes one
// value out of a node, such as a dictionary's item, and expects a constant, nothing, or another
// node. Checking repeats the reads from the roots down, and so finds the object that each node is
// now. It need not be the one that was traced, so a new cache with the same structure passes, and
// guards keep no object alive. Two nodes must still be two objects.
//
// A model has thousands of nodes, and few change between calls. So a check that passes also hashes
// the memory that its reads came from, such as each dictionary's version. The next check compares
// that, repeats only the reads of the nodes that keep changing, and reads everything if either
// fails.
#pragma once

#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "python/capture/locations.h"
#include "python/capture/tensor_state.h"

namespace tarry::python::capture {

// The objects and the tensors of one call that has passed.
struct Match {
  py::list objects;
  BorrowedTensors tensors;  // the tape's arguments
  std::optional<aten::Storages> storages;
};

class Guards {
 public:
  // `roots` has the function and its arguments, as for the traced call. Null if anything differs.
  std::unique_ptr<Match> check(const py::list& roots);
  // What differed at the last check, like "`model.scale` has changed".
  std::string difference() const;
  // Counts a write to each tensor that the traced call wrote, as its ops did.
  void bump_versions(const Match& match) const;

 private:
  friend class AccessLog;

  enum class Expect : uint8_t { Constant, Signs, NewNode, KnownNode, Measure };

  struct Read {
    Location location;
    Expect expect = Expect::Constant;
    int node = -1;
    py::object constant;  // null if nothing is to be there
    PyObject* found = nullptr;
    trace::Site site = trace::kNoSite;
  };

  struct Node {
    PyObject* object = nullptr;  // borrowed, and valid only during a check
    PyTypeObject* type = nullptr;
    // If it is a dictionary with this version, its reads have passed, and their nodes are bound.
    uint64_t version = 0;
    PyObject* planned = nullptr;  // the object when the plan was made
    uint32_t first_read = 0;
    uint32_t end_read = 0;
    bool has_version = false;
    bool is_compared = false;  // the usual plan has its memory, and does not repeat its reads
  };

  // How a node's memory has differed from one plan to the next.
  struct Changes {
    uint64_t hash = 0;
    uint64_t last_check = 0;
    bool has_hash = false;
    bool are_frequent = false;
  };

  // Where a node comes from, for messages.
  struct Origin {
    int holder = -1;
    Location location{Place::Item};
    std::optional<std::string> label;  // in place of the path; empty for a module's globals
    trace::Site site = trace::kNoSite;
  };

  struct TensorGuard {
    int node;
    bool with_values;
    int argument;  // of the tape, or -1
    bool has_no_hooks;
  };

  // What one check does.
  struct Plan {
    struct PlanStep {
      size_t ranges;  // of the snapshot that are compared first
      int node;       // whose reads are repeated
    };

    Snapshot snapshot;
    std::vector<PlanStep> steps;
    // A holder and a read, which expects a node that another read binds.
    std::vector<std::pair<int, int>> known_reads;
    std::vector<TensorGuard> tensors;  // that are described, and must give these words
    aten::CallKey::Words tensor_words;
    // Unless all tensors are described: the tape's arguments, and the storages of the others.
    std::vector<PyObject*> arguments;
    aten::Storages::Layout storages;
    std::unordered_set<const c10::StorageImpl*> compared_storages;
    bool had_sharding = trace::LazyStorage::any_is_sharded;
  };

  struct Difference {
    int node = -1;
    int read = -1;
    const char* what = "";
  };

  static std::string name_of(std::span<const Origin> origins, int node,
                             const Location* location = nullptr, int depth = 0);

  bool differs(int node, const char* what, int read = -1);
  bool check_weak_roots();
  std::unique_ptr<Match> run(const Plan& plan);
  bool check_nodes(const Plan& plan, std::vector<py::object>& held);
  bool check_reads(int index, std::vector<py::object>& held);
  bool check_aliasing(const Plan& plan);
  bool check_tensors(const Plan& plan, Match& described);
  // Gives, for each word, the node that it describes, if `owners` is not null.
  bool describe_tensors(const Plan& plan, Match& described, aten::CallKey::Words& words,
                        std::vector<int>* owners);
  std::unique_ptr<Match> with_compared_tensors(const Plan& plan, const Match& described) const;

  // check_plan.cpp
  bool add_ranges(int index, Snapshot& snapshot) const;
  void plan_next_checks(const Match& match);
  void plan_tensors(Plan& plan, const Match& match, const std::vector<bool>& is_described);

  std::vector<Node> nodes_;  // the list of roots comes first, and each node after its holder
  std::vector<Read> reads_;
  std::vector<Origin> origins_;
  std::vector<std::pair<int, py::weakref>> weak_roots_;
  std::unordered_map<PyObject*, int> addresses_;  // by each node's `planned` object
  std::vector<py::object> held_;                  // so that no other object gets their address
  std::vector<std::pair<py::object, py::object>> queries_;  // a function and its result
  Plan everything_;
  std::vector<int> word_owners_;  // for its `tensor_words`
  std::vector<int> written_arguments_;
  std::vector<int> exposed_;  // the nodes of a match's `objects`
  bool sees_offsets_ = false;
  py::object untraced_codes_;

  // The GIL guards these, and the state of each node and read: a check never lets go of it.
  std::optional<Plan> usual_;
  std::vector<Changes> changes_;  // by node
  uint64_t checks_ = 0;
  Difference difference_;
  std::vector<PyObject*> elements_;
  aten::CallKey::Words words_;
};

}  // namespace tarry::python::capture
