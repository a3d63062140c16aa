// An Attention, RaggedAttention or AttentionBackward node, and how its work is divided among tasks.
#pragma once

#include "cpu/ops/attention/softmax.h"
#include "cpu/ops/gemm/plan.h"
#include "ir/library.h"

namespace tarry::cpu::attention {

// In a block. Its scores are read three times, and should still be in the cache.
inline constexpr int64_t kMaxQueries = 96;

// So few queries of one key head would not repay the packing of the keys.
inline constexpr int64_t kMaxGemvQueries = 8;

// An array of (batch, head, position, feature). It has no data if it is an absent mask.
template <class T>
struct Heads {
  T* data = nullptr;
  std::array<int64_t, 4> strides{};

  Matrix<T> of(int64_t batch, int64_t head, int64_t position = 0) const {
    if (data == nullptr) return {};
    return Matrix<T>{data + batch * strides[0] + head * strides[1], strides[2], strides[3]}.from(
        position, 0);
  }
};

// The queries and keys that attend to each other. Unless they are paged, that is one of the batch.
struct Sequence {
  int64_t batch;
  int64_t queries, keys;
  int64_t first_query = 0;
  // Keys are counted from here, since no query's window has the earlier ones.
  int64_t first_key = 0;
  int64_t last_key_of_first_query = 0;  // if they are causal
  Matrix<const int32_t> pages;          // its row of the block table
};

// All that is known before a run. See ir/prim.h for the order of the operands.
struct Problem {
  bool uses_gemv(const Sequence& s) const { return gemv && group * s.queries <= kMaxGemvQueries; }
  const gemm::Method& method(const gemm::Plan& plan) const {
    return plan.method(gemm::packing_of(plan.types.precision), kMaxQueries);
  }
  const gemm::MicroKernels& kernels() const { return *method(*of_scores).kernels; }

  template <class T>
  Heads<const T> operand(const Routine::Frame& frame, size_t i) const {
    if (i >= frame.operands.size()) return {};
    return {reinterpret_cast<const T*>(frame.operands[i]), strides[i]};
  }
  template <class T>
  Heads<T> result(const Routine::Frame& frame, size_t i) const {
    return {reinterpret_cast<T*>(frame.results[i]), strides[frame.operands.size() + i]};
  }

  // Rounds rows of accumulators, with a column for each feature, into a result.
  template <class T, class Stored>
  void store(Matrix<T> from, int64_t rows, Matrix<Stored> to) const {
    const gemm::Finisher::FinishCall call{as_bytes(from).read(), as_bytes(to), rows, features};
    if (call.c.data != call.result.data) of_scores->finisher->run(&call);
  }

  bool is_forward;
  size_t mask_operand;  // past the last if there is none
  ir::AttentionAttrs attrs;
  ir::DType dtype;
  int64_t batch, key_heads;
  int64_t group;                    // query heads for each key head
  int64_t queries, keys, features;  // `keys` is of one page if they are paged
  int64_t pages;
  int64_t sequences, most_pages;                // the shape of the block table
  std::vector<std::array<int64_t, 4>> strides;  // of the operands and then the results
  std::shared_ptr<const SoftmaxKernels> softmax_of_gemv, softmax_of_tiles;
  std::shared_ptr<const GemvKernels> gemv;  // null unless the keys can be read unpacked
  // For the GEMMs whose A is an operand, and for those whose A is scores.
  std::shared_ptr<const gemm::Plan> of_operands, of_scores;
  gemm::Packer widener;
};

// `parts` tasks share each key head, and take its blocks of queries in turn.
struct Share {
  Sequence sequence;
  int64_t key_head;
  int64_t part = 0;
  int64_t parts = 1;
};

}  // namespace tarry::cpu::attention
