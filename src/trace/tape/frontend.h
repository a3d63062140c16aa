// What the core needs from the language of the user's program, which is Python: source lines,
// exceptions, warnings, and the interpreter's lock and signal handlers.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <vector>

#include "ir/type.h"

namespace tarry::trace {

// Stands for a line of the user's program.
using Site = int32_t;
inline constexpr Site kNoSite = -1;

struct Place {
  std::string function = "?";
  std::string file = "<unknown>";
  int line = 0;
  Site caller = kNoSite;     // for a line of an installed package, the user's own that led to it
  bool is_backward = false;  // then it is the forward op's line
};

enum class Refusal : uint8_t { GraphBreak, GraphLimit };

class Frontend {
 public:
  virtual ~Frontend() = default;

  // The innermost frame that is the user's.
  virtual Site current_site() = 0;
  // All of the user's frames, innermost first.
  virtual std::vector<Site> current_stack() = 0;
  virtual Place place(Site site) = 0;
  virtual Site site_of(const Place& place) = 0;
  // Whether sites are to have their `caller`, which takes longer to find.
  virtual void name_callers(bool /*wanted*/) {}
  // Like `/home/me/train.py:12`.
  std::string describe(Site site) {
    const Place where = place(site);
    return where.file + ':' + std::to_string(where.line);
  }

  [[noreturn]] virtual void raise(Refusal refusal, const std::string& message) = 0;
  // Like std::rethrow_exception, for an error that more than one thread may raise.
  [[noreturn]] virtual void rethrow(const std::exception_ptr& error) = 0;
  // Called before this thread raises a job's failure, to take back the steps that it skipped.
  virtual void note_failure() {}
  // Throws if the user has made warnings errors.
  virtual void warn(Site site, const std::string& message) = 0;
  // Runs `wait` without the GIL, which the thread that it waits for may need.
  virtual void while_others_run(const std::function<void()>& wait) = 0;
  // Runs the handlers of the signals that have come, and throws what they raise.
  virtual void raise_if_interrupted() = 0;
  // Runs `work`, which calls Python at a time when tensors cannot be read. Signal handlers and the
  // garbage collector's finalizers, which might read them, run before or after it.
  virtual void without_interruptions(const std::function<void()>& work) = 0;
  // Gives a function that applies this thread's settings, such as its thread count, to another.
  virtual std::function<void()> thread_settings() = 0;
  virtual ir::Numerics numerics() { return {}; }
};

}  // namespace tarry::trace
