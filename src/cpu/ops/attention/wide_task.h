// Attention in float32 and float64.
#pragma once

#include "cpu/ops/attention/task.h"

namespace tarry::cpu::attention {

template <class T>
class WideTask : public Task<T, T> {
  using Base = Task<T, T>;
  using Base::batch_, Base::key_head_, Base::p_, Base::scores_, Base::workspace_;
  using Base::for_blocks, Base::operand, Base::result, Base::rows_in;

 public:
  WideTask(const Problem& p, const Routine::Frame& frame, int64_t number, int64_t parts)
      : Base(p, frame, number, parts, kTileRows, 1), tiles_(*p.blocks.tiles) {}

  void forward() {
    const Matrix<const T> k = operand(1).of(batch_, key_head_);
    const Matrix<const T> v = operand(2).of(batch_, key_head_);
    if (p_.gemv) {
      return for_blocks([&](const QueryBlock& b) {
        this->attend_by_gemv(b, rows_in(operand(0), b), rows_in(result(0), b));
      });
    }
    const int64_t count = this->keys_to_pack();
    const Panels<T> keys = packed(k.transposed(), p_.features, count);
    const Panels<T> values = packed(v, count, p_.features);
    for_blocks([&](const QueryBlock& b) {
      keys.multiply(rows_in(operand(0), b), {}, scores_, b.rows, b.keys, p_.features);
      this->softmax(b);
      values.multiply(scores_.read(), {}, rows_in(result(0), b), b.rows, p_.features, b.keys);
      this->normalise(b, rows_in(result(0), b));
    });
  }

  // Writes the gradient of its queries, and its share of those of the keys and values.
  void backward(Matrix<T> dk, Matrix<T> dv) {
    const Matrix<const T> k = operand(2).of(batch_, key_head_);
    const Panels<T> keys = packed(k.transposed(), p_.features, p_.keys);
    const Panels<T> key_rows = packed(k, p_.keys, p_.features);
    const Panels<T> values =
        packed(operand(3).of(batch_, key_head_).transposed(), p_.features, p_.keys);
    const Matrix<T> gradients = this->new_block();
    T* const memory =
        workspace_.template take<T>(this->block_rows_ * round_up(p_.features, tiles_.lanes));
    int64_t summed_keys = 0;  // the rows of `dk` and `dv` from here on are still unwritten
    for_blocks([&](const QueryBlock& b) {
      const Matrix<const T> grad = rows_in(operand(0), b);
      const Matrix<const T> q = rows_in(operand(1), b);
      keys.multiply(q, {}, scores_, b.rows, b.keys, p_.features);
      values.multiply(grad, {}, gradients, b.rows, b.keys, p_.features);
      this->softmax_backward(b, gradients, grad, rows_in(operand(4), b));
      key_rows.multiply(gradients.read(), {}, rows_in(result(0), b), b.rows, p_.features, b.keys);
      // sums += weights' @ rows
      const auto accumulate = [&](Matrix<T> weights, Matrix<const T> rows, Matrix<T> sums) {
        const Panels<T> panels(tiles_, memory, b.rows, p_.features);
        const Matrix<const T> a = weights.read().transposed();
        panels.pack(*p_.blocks.transposer, rows);
        panels.multiply(a, sums.read(), sums, std::min(summed_keys, b.keys));
        panels.multiply(a.from(summed_keys, 0), {}, sums.from(summed_keys, 0),
                        b.keys - summed_keys);
      };
      accumulate(scores_, grad, dv);
      accumulate(gradients, q, dk);
      summed_keys = std::max(summed_keys, b.keys);
    });
    for (int64_t j = summed_keys; j < p_.keys; ++j) {
      for (const Matrix<T>& sums : {dk, dv}) std::fill_n(sums.at(j, 0), p_.features, T(0));
    }
  }

 private:
  Panels<T> packed(Matrix<const T> x, int64_t depth, int64_t columns) {
    const Panels<T> panels(tiles_, workspace_, depth, columns);
    panels.pack(*p_.blocks.transposer, x);
    return panels;
  }

  const TileKernels& tiles_;
};

}  // namespace tarry::cpu::attention
