#include "aten/record/forward_lines.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "aten/device/device.h"

namespace tarry::aten {
namespace {

// The nodes of a longer forward pass than this lose their lines, the earliest first.
constexpr size_t kMostNodes = 1 << 16;

struct ForwardLine {
  uint64_t node = UINT64_MAX;
  trace::Site site = trace::kNoSite;
};

// Autograd numbers the nodes that each thread makes.
ForwardLine& line_of(uint64_t node) {
  thread_local std::vector<ForwardLine> lines(kMostNodes);
  return lines[node % kMostNodes];
}

}  // namespace

trace::Site with_forward_line(trace::Site site, bool is_in_backward_pass) {
  if (!is_in_backward_pass) {
    // An op's node is made just before the op is recorded.
    const uint64_t node = at::sequence_number::peek() - 1;
    if (line_of(node).node != node) line_of(node) = {node, site};
    return site;
  }
  const auto node = torch::autograd::get_current_node();
  if (!node) return site;
  const ForwardLine& line = line_of(node->sequence_nr());
  // The nodes that add to `.grad` have the greatest number, and no forward op.
  if (line.node != node->sequence_nr() || line.node == UINT64_MAX) return site;
  trace::Place place = tracer().frontend().place(line.site);
  place.is_backward = true;
  return tracer().frontend().site_of(place);
}

}  // namespace tarry::aten
