// The part of attention's tasks that is not matmuls: blocks of queries, masks and the softmax.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/ops/attention/problem.h"

namespace tarry::cpu::attention {

// `rows` queries of one head from `start` on, which attend to `keys` keys from `first_key` on. If
// the sequence has only one query, the rows are that query in the heads from `head` on.
struct QueryBlock {
  int64_t head, start, rows, keys;
  int64_t first_key = 0;
};

// Scores, masks and accumulators are of T. Queries, keys, values and their gradients are of Stored.
template <class T, class Stored>
class QueryBlocks {
 protected:
  // A block of scores has room for whole tiles.
  QueryBlocks(const Problem& p, const Routine::Frame& frame, const Share& share)
      : p_(p),
        frame_(frame),
        s_(share.sequence),
        key_head_(share.key_head),
        part_(share.part),
        parts_(share.parts),
        rows_are_heads_(p.uses_gemv(s_) && s_.queries == 1),
        softmax_(p.uses_gemv(s_) ? *p.softmax_of_gemv : *p.softmax_of_tiles),
        stride_(conflict_free_stride<T>(round_up(s_.keys, p.kernels().nr()))) {
    // Two blocks of scores must fit, since the backward pass also has their gradients.
    const int64_t fitting = cache_block_bytes() / static_cast<int64_t>(2 * stride_ * sizeof(T));
    // Smaller blocks skip more of what a causal mask hides.
    const int64_t most = p.attrs.causal ? kMaxQueries / 2 : kMaxQueries;
    // If the parts cannot divide the query heads, each head needs a block for every part.
    const int64_t shared =
        heads() % parts_ == 0 ? rows_of_head() : ceil_div(rows_of_head(), parts_);
    block_rows_ = even_part_size(shared, std::clamp(fitting, most / 2, most),
                                 p.uses_gemv(s_) ? 1 : p.kernels().kernel.mr);
    scores_ = new_block();
  }

  template <class U = Stored>
  Heads<const U> operand(size_t i) const {
    return p_.operand<U>(frame_, i);
  }
  template <class U = Stored>
  Heads<U> result(size_t i) const {
    return p_.result<U>(frame_, i);
  }
  template <class U>
  Matrix<U> rows_in(const Heads<U>& x, const QueryBlock& b) const {
    Matrix<U> rows = x.of(s_.batch, b.head, s_.first_query + b.start);
    if (rows_are_heads_) rows.row = x.strides[1];
    return rows;
  }
  Matrix<T> new_block() { return {workspace_.take<T>(block_rows_ * stride_), stride_, 1}; }

  template <class Body>
  void for_blocks(const Body& body, bool skips_hidden_keys = true) {
    const int64_t each = ceil_div(rows_of_head(), block_rows_);
    for (int64_t i = part_; i < each * heads(); i += parts_) {
      const int64_t start = i / heads() * block_rows_;
      QueryBlock b{key_head_ * p_.group + (rows_are_heads_ ? start : i % heads()),
                   rows_are_heads_ ? 0 : start, std::min(block_rows_, rows_of_head() - start),
                   s_.keys};
      if (p_.attrs.causal) b.keys = std::min(last_key_of(b, b.rows - 1) + 1, s_.keys);
      if (skips_hidden_keys) b.keys = keys_needed(b);
      body(b);
    }
  }

  // The most keys that any block needs, which is all that is worth packing.
  int64_t keys_to_pack() {
    int64_t most = 1;
    for_blocks([&](const QueryBlock& b) { most = std::max(most, b.keys); });
    return most;
  }

  // Gives each row `columns` weights, whose stride is in elements.
  void softmax(const QueryBlock& b, Matrix<T> logsumexp, void* weights, int64_t stride,
               int64_t columns) {
    for (int64_t i = 0; i < b.rows && p_.attrs.window > 0; ++i) {
      const int64_t too_old = last_key_of(b, i) + 1 - p_.attrs.window - b.first_key;
      std::fill_n(scores_.at(i, 0), std::clamp<int64_t>(too_old, 0, b.keys),
                  -std::numeric_limits<T>::infinity());
    }
    SoftmaxKernels::Rows call = softmax_call(b, logsumexp.read());
    call.cleared = columns;
    call.weights = weights;
    call.weights_row = stride;
    call.reciprocals = reciprocals_.data();
    softmax_.forward(&call);
  }
  // Whether the mask hid every key from row `i` of the last `softmax`.
  bool saw_nothing(int64_t i) const { return reciprocals_[i] == 0; }

  // Divides the outputs of the last `softmax` by their sums of weights.
  void normalise(const QueryBlock& b, Matrix<T> out) {
    const SoftmaxKernels::Rows call{.scores = out.data,
                                    .row = out.row,
                                    .rows = b.rows,
                                    .columns = p_.features,
                                    .reciprocals = reciprocals_.data()};
    softmax_.normalise(&call);
  }

  // `grad` and `out` are the block's rows of the output's gradient, and of the output.
  void softmax_backward(const QueryBlock& b, Matrix<T> gradients, Matrix<const T> grad,
                        Matrix<const T> out) {
    std::array<T, kMaxQueries> dots{};
    for (int64_t i = 0; i < b.rows; ++i) {
      T sum = 0;
      if (grad.column == 1 && out.column == 1) {
#pragma omp simd reduction(+ : sum)
        for (int64_t j = 0; j < p_.features; ++j) sum += grad.at(i, 0)[j] * out.at(i, 0)[j];
      } else {
        for (int64_t j = 0; j < p_.features; ++j) sum += *grad.at(i, j) * *out.at(i, j);
      }
      dots[i] = sum;
    }
    SoftmaxKernels::Rows call = softmax_call(b, rows_in(operand<T>(5), b));
    call.gradients = gradients.data;
    call.dots = dots.data();
    softmax_.backward(&call);
  }

  const Problem& p_;
  const Routine::Frame& frame_;
  const Sequence s_;
  int64_t key_head_, part_, parts_;
  bool rows_are_heads_;
  const SoftmaxKernels& softmax_;
  int64_t stride_;  // between rows of scores
  int64_t block_rows_;
  Workspace workspace_;
  Matrix<T> scores_;

 private:
  static constexpr int64_t kMaskChunk = 64;

  int64_t heads() const { return rows_are_heads_ ? 1 : p_.group; }
  int64_t rows_of_head() const { return rows_are_heads_ ? p_.group : s_.queries; }
  // The last that row `i` sees, if attention is causal.
  int64_t last_key_of(const QueryBlock& b, int64_t i) const {
    return s_.last_key_of_first_query + b.start + (rows_are_heads_ ? 0 : i);
  }

  // Drops the last keys if the mask hides them from every query of the block, as it does padding.
  int64_t keys_needed(const QueryBlock& b) {
    const Matrix<const T> mask = rows_in(operand<T>(p_.mask_operand), b);
    if (mask.data == nullptr || mask.column != 1) return b.keys;
    int64_t end = 1;
    for (int64_t i = b.rows; i-- > 0 && end < b.keys;) {
      // Rows of a padding mask are equal, and comparing them is quicker than searching each.
      const size_t bytes = (b.keys - end) * sizeof(T);
      if (i + 1 < b.rows && std::memcmp(mask.at(i, end), mask.at(i + 1, end), bytes) == 0) continue;
      int64_t j = b.keys;
      while (j - kMaskChunk >= end && are_hidden(mask.at(i, j - kMaskChunk), kMaskChunk))
        j -= kMaskChunk;
      while (j > end && are_hidden(mask.at(i, j - 1), 1)) --j;
      end = j;
    }
    // In eager, a hidden key or value that is not finite still makes the result NaN, so it stays.
    for (; finite_from_ > end; --finite_from_) {
      for (const size_t i : {1, 2}) {
        if (!is_finite(
                operand(p_.is_forward ? i : i + 1).of(s_.batch, key_head_, finite_from_ - 1)))
          return std::min(finite_from_, b.keys);
      }
    }
    return end;
  }

  static bool are_hidden(const T* mask, int64_t count) {
    int shows = 0;
#pragma omp simd reduction(| : shows)
    for (int64_t j = 0; j < count; ++j)
      shows |= int{mask[j] != -std::numeric_limits<T>::infinity()};
    return shows == 0;
  }

  bool is_finite(Matrix<const Stored> row) const {
    if constexpr (std::is_floating_point_v<Stored>) {
      // Multiplying by zero gives NaN for exactly the values that are not finite.
      T sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t j = 0; j < p_.features; ++j) sum += row.data[j * row.column] * 0;
      return sum == 0;
    } else {
      const int exponent = p_.dtype == ir::DType::BF16 ? 0x7f80 : 0x7c00;
      int is_full = 0;
#pragma omp simd reduction(| : is_full)
      for (int64_t j = 0; j < p_.features; ++j)
        is_full |= int{(row.data[j * row.column] & exponent) == exponent};
      return is_full == 0;
    }
  }

  SoftmaxKernels::Rows softmax_call(const QueryBlock& b, Matrix<const T> logsumexp) {
    Matrix<const T> mask = rows_in(operand<T>(p_.mask_operand), b).from(0, b.first_key);
    if (mask.data != nullptr && mask.column != 1) {
      if (mask_.data == nullptr) mask_ = new_block();
      p_.of_scores->transposer->transpose(mask.transposed(), b.keys, b.rows, mask_);
      mask = mask_.read();
    }
    return {scores_.data,
            stride_,
            b.rows,
            b.keys,
            p_.attrs.causal ? last_key_of(b, 0) + 1 - b.first_key : b.keys,
            p_.attrs.scale,
            mask.data,
            mask.row,
            const_cast<T*>(logsumexp.data),
            logsumexp.row,
            b.keys};
  }

  // Keys and values are known to be finite from here on.
  int64_t finite_from_ = s_.keys;
  Matrix<T> mask_;
  std::array<T, kMaxQueries> reciprocals_{};
};

}  // namespace tarry::cpu::attention
