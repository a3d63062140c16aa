// A tape as a graph of the ops that the user called, for people to read. It uses metadata only.
#pragma once

#include <string>
#include <vector>

#include "trace/tape/tape.h"

namespace tarry::trace {

struct Drawing {
  struct Edge {
    int node;
    int output;
  };
  struct Node {
    std::string op;
    std::vector<std::string> shapes;  // one for each output
    std::vector<Edge> operands;
    std::vector<std::string> attributes;  // like `dim=1`
    std::string location;
    int entry = -1;  // on the tape; -1 for data and views
  };

  std::vector<Node> nodes;  // each after its operands
  std::vector<Edge> roots;
};

// What these tensors depend on.
Drawing draw(const Tape& tape, const std::vector<Root>& roots, Frontend& frontend);
// What a program for the `wanted` slots runs.
Drawing draw(const Tape& tape, const std::vector<bool>& wanted, Frontend& frontend);

// Both in PyTorch/XLA's formats.
std::string to_text(const Drawing& drawing);
std::string to_dot(const Drawing& drawing);

}  // namespace tarry::trace
