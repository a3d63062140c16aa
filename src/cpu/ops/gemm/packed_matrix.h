// Packs B with its scales and zero points into panels (panel_format.h), and gets them back.
#pragma once

#include "cpu/ops/gemm/plan.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

// Packs some columns of one GEMM's B, from `weights` as Addresses has them. Unless B is floats, `k`
// is the whole of K.
void pack_panels(const Plan& plan, const Problem& problem, const PanelFormat& format,
                 std::span<std::byte* const> weights, int64_t index, Range columns, Range k,
                 std::byte* to);

// The whole of B, for every GEMM of a batch, in a buffer that also holds its format.
class PackedMatrix {
 public:
  enum class Lifetime : uint8_t { OneRun, Kept, Stored };

  explicit PackedMatrix(runtime::BufferRef buffer) : buffer_(std::move(buffer)) {}

  // Unless it is for one run, the values are looked at first, to find the smallest format that
  // holds them. That changes no result.
  static PackedMatrix of(const Plan& plan, const Problem& problem,
                         std::span<std::byte* const> weights, Lifetime lifetime,
                         const Threads& threads);
  // The most that `of` allocates.
  static int64_t bytes_for(const Problem& problem, const PanelFormat& format);
  // All that `of` depends on, besides the values.
  static runtime::PackedWeights::Key key_for(const Plan& plan, const Problem& problem);
  // Gives weight `i` back, bit for bit, from such a buffer. Empty if packing loses some of it.
  static Weights::Unpacker unpacker_for(const Plan& plan, const Problem& problem, size_t i);

  explicit operator bool() const { return buffer_ != nullptr; }
  const runtime::BufferRef& buffer() const { return buffer_; }
  const PanelFormat& format() const;
  std::byte* panels(const Problem& problem, int64_t index) const;
  // The B of one GEMM of the batch, for a problem that is only that GEMM.
  PackedMatrix part(const Problem& problem, int64_t index) const;

 private:
  runtime::BufferRef buffer_;
  int64_t start_ = 0;  // in bytes
};

}  // namespace tarry::cpu::gemm
