// Lets one plan serve many sizes. A heuristic passes its answer through `choose`, and planning at
// other sizes can then repeat the answers of the first plan. Only a choice that is right either way
// may go through it.
#pragma once

#include <cstdint>
#include <source_location>
#include <stdexcept>
#include <utility>
#include <vector>

namespace tarry::ir {

class Choices {
 public:
  // Planning has come to another heuristic than the first plan did, and so is not like that one.
  struct Diverged : std::exception {};

  // While one lives, this thread's heuristics go through `choices`. The first scope records them.
  class Scope {
   public:
    explicit Scope(Choices& choices) {
      choices.next_ = 0;
      active = &choices;
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      active->is_recorded_ = true;
      active = nullptr;
    }
  };

  // For work that is cached, and so is done for only one of the plans that use it.
  class Pause {
   public:
    Pause() = default;
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { active = paused_; }

   private:
    Choices* const paused_ = std::exchange(active, nullptr);
  };

  static inline thread_local Choices* active = nullptr;

  int64_t choose(int64_t answer, const std::source_location& where) {
    if (!is_recorded_) return made_.emplace_back(Choice{where, answer}).answer;
    if (next_ == made_.size() || made_[next_].where.line() != where.line() ||
        made_[next_].where.file_name() != where.file_name()) {
      throw Diverged();
    }
    return made_[next_++].answer;
  }

 private:
  struct Choice {
    std::source_location where;
    int64_t answer;
  };

  std::vector<Choice> made_;
  size_t next_ = 0;
  bool is_recorded_ = false;
};

template <class Answer>
Answer choose(Answer answer, const std::source_location& where = std::source_location::current()) {
  if (Choices::active == nullptr) return answer;
  return static_cast<Answer>(Choices::active->choose(static_cast<int64_t>(answer), where));
}

// For a rewrite that is right only if it `applies`, and is never needed.
inline bool choose_if(bool applies,
                      const std::source_location& where = std::source_location::current()) {
  return choose(applies, where) && applies;
}

}  // namespace tarry::ir
