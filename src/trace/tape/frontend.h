// The language that the user's program is written in.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace tarry::trace {

// Stands for a line of the user's program.
using Site = int32_t;
inline constexpr Site kNoSite = -1;

struct Place {
  std::string function = "?";
  std::string file = "<unknown>";
  int line = 0;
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
  // Like `/home/me/train.py:12`.
  std::string describe(Site site) {
    const Place where = place(site);
    return where.file + ':' + std::to_string(where.line);
  }

  [[noreturn]] virtual void raise(Refusal refusal, const std::string& message) = 0;
  // Throws if the user has made warnings errors.
  virtual void warn(Site site, const std::string& message) = 0;
  // Runs `wait` without the language's global lock, which the holder of ours may need.
  virtual void while_others_run(const std::function<void()>& wait) = 0;
  virtual void raise_if_interrupted() = 0;
  // A function that makes another thread compute as this one does.
  virtual std::function<void()> thread_settings() = 0;
};

}  // namespace tarry::trace
