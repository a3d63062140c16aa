// Lets several routines share one team and one barrier, and balance their tasks among each other.
#pragma once

#include <memory>
#include <vector>

#include "cpu/support/host.h"

namespace tarry::cpu {

class JointWork {
 public:
  // Gives a thread its next task of one piece, or -1.
  using Next = std::function<int64_t()>;

  struct Piece {
    virtual ~Piece() = default;
    virtual void run(const Next& next) const = 0;

    int64_t tasks = 0;
    int64_t work = 0;  // in vector instructions
  };

  void add(std::unique_ptr<const Piece> piece) { pieces_.push_back(std::move(piece)); }
  // Runs all that have been added, and forgets them.
  void finish(const Threads& threads);

 private:
  std::vector<std::unique_ptr<const Piece>> pieces_;
};

}  // namespace tarry::cpu
