// Packed sequences. PyTorch's composites record ops for each distinct length, so that no two
// batches make the same graph. Here the lengths are data: an index from packed rows to padded ones.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace tarry::aten {

// Padded rows are in the order of steps, and within one in the order of sequences.
class Packing {
 public:
  // Each gives nothing unless its list is the CPU's, is positive, never grows, and fits the rest.
  static std::optional<Packing> of_packed(const at::Tensor& data, const at::Tensor& batch_sizes);
  static std::optional<Packing> of_lengths(const at::Tensor& lengths, int64_t most_steps);

  int64_t steps() const { return std::ssize(batch_sizes_); }
  int64_t batch() const { return std::ssize(lengths_); }
  at::Tensor batch_sizes() const;
  at::Tensor lengths() const;

  // The padded row of each packed one. If `reversed`, every sequence starts with its last step.
  at::Tensor places(c10::Device device, bool reversed = false) const;
  // The padded row at which each sequence ends.
  at::Tensor ends(c10::Device device) const;

 private:
  Packing(std::vector<int64_t> batch_sizes, std::vector<int64_t> lengths)
      : batch_sizes_(std::move(batch_sizes)), lengths_(std::move(lengths)) {}

  std::vector<int64_t> batch_sizes_;
  std::vector<int64_t> lengths_;
};

void register_packed_sequences();

}  // namespace tarry::aten
