#include "aten/fused/packed_sequences.h"

#include <ATen/ops/_pack_padded_sequence_backward_native.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "aten/device/device.h"
#include "aten/record/recorder.h"

namespace tarry::aten {
namespace {

using at::Tensor;
using Counts = std::vector<int64_t>;

// Empty unless they are positive and never grow.
Counts falling(const Tensor& given) {
  if (!is_bare(given) || !given.is_cpu() || given.dim() != 1 || given.dtype() != at::kLong)
    return {};
  const Tensor dense = given.contiguous();
  const Counts counts(dense.const_data_ptr<int64_t>(),
                      dense.const_data_ptr<int64_t>() + dense.numel());
  return std::ranges::is_sorted(counts, std::greater()) && !counts.empty() && counts.back() > 0
             ? counts
             : Counts();
}

// How many exceed 0, 1, 2 and so on. This takes lengths to batch sizes, and back.
Counts conjugate(const Counts& counts) {
  Counts exceeding;
  for (int64_t n = std::ssize(counts); n > 0; --n) exceeding.resize(counts[n - 1], n);
  return exceeding;
}

// With the steps first.
Tensor padded(const Packing& packing, const Tensor& data, int64_t steps, const at::Scalar& filler) {
  at::DimVector sizes(data.sizes());
  sizes[0] = steps * packing.batch();
  const Tensor rows =
      data.new_full(sizes, filler).index_copy(0, packing.places(data.device()), data);
  sizes[0] = packing.batch();
  sizes.insert(sizes.begin(), steps);
  return at::_unsafe_view(rows, sizes);
}

std::tuple<Tensor, Tensor> pack(const Tensor& input, const Tensor& given_lengths,
                                bool batch_first) {
  const Tensor lengths = given_lengths.cpu();
  if (input.dim() >= 2 && input.numel() > 0) {
    const Tensor steps = batch_first ? input.transpose(0, 1) : input;
    const auto packing = Packing::of_lengths(lengths, steps.size(0));
    if (packing && packing->batch() == steps.size(1)) {
      return {steps.flatten(0, 1).index_select(0, packing->places(input.device())),
              packing->batch_sizes()};
    }
  }
  return at::native::_pack_padded_sequence(input, lengths, batch_first);
}

Tensor pack_backward(const Tensor& grad, c10::SymIntArrayRef sizes, const Tensor& given_batch_sizes,
                     bool batch_first) {
  const Tensor batch_sizes = given_batch_sizes.cpu();
  const auto packing = Packing::of_packed(grad, batch_sizes);
  if (!packing || sizes.size() < 2)
    return at::native::_pack_padded_sequence_backward_symint(grad, sizes, batch_sizes, batch_first);
  const Tensor steps = padded(*packing, grad, sizes[batch_first ? 1 : 0].expect_int(), 0);
  return batch_first ? steps.transpose(0, 1) : steps;
}

std::tuple<Tensor, Tensor> pad(const Tensor& data, const Tensor& given_batch_sizes,
                               bool batch_first, const at::Scalar& filler, int64_t total) {
  const Tensor batch_sizes = given_batch_sizes.cpu();
  const auto packing = Packing::of_packed(data, batch_sizes);
  if (!packing || (total > 0 && total < packing->steps()))
    return at::native::_pad_packed_sequence(data, batch_sizes, batch_first, filler, total);
  const Tensor steps = padded(*packing, data, std::max(total, packing->steps()), filler);
  return {batch_first ? steps.transpose(0, 1) : steps, packing->lengths()};
}

}  // namespace

std::optional<Packing> Packing::of_packed(const Tensor& data, const Tensor& batch_sizes) {
  const Counts counts = falling(batch_sizes);
  if (counts.empty() || !is_bare(data) || data.dim() == 0 || counts[0] > data.size(0) ||
      std::reduce(counts.begin(), counts.end()) != data.size(0)) {
    return {};
  }
  return Packing{counts, conjugate(counts)};
}

std::optional<Packing> Packing::of_lengths(const Tensor& lengths, int64_t most_steps) {
  const Counts counts = falling(lengths);
  if (counts.empty() || counts[0] > most_steps) return {};
  return Packing{conjugate(counts), counts};
}

Tensor Packing::batch_sizes() const { return at::tensor(batch_sizes_, at::kLong); }
Tensor Packing::lengths() const { return at::tensor(lengths_, at::kLong); }

Tensor Packing::places(c10::Device device, bool reversed) const {
  Counts rows;
  for (int64_t t = 0; t < steps(); ++t) {
    for (int64_t b = 0; b < batch_sizes_[t]; ++b)
      rows.push_back((reversed ? lengths_[b] - 1 - t : t) * batch() + b);
  }
  return at::tensor(rows, at::kLong).to(device);
}

Tensor Packing::ends(c10::Device device) const {
  Counts rows;
  for (int64_t b = 0; b < batch(); ++b) rows.push_back((lengths_[b] - 1) * batch() + b);
  return at::tensor(rows, at::kLong).to(device);
}

void register_packed_sequences() {
  static auto* const libraries = new std::vector<torch::Library>;
  for (c10::DispatchKey key : {kKey, kAutogradKey}) {
    torch::Library& library =
        libraries->emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library.impl("_pad_packed_sequence", &pad);
    library.impl("_pack_padded_sequence_backward", &pack_backward);
    if (key == kKey) library.impl("_pack_padded_sequence", &pack);
  }
}

}  // namespace tarry::aten
