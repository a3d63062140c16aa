// Attention in 16-bit floats, with the kernels of ops/gemm. Scores and sums are float32.
#pragma once

#include "cpu/ops/attention/task.h"
#include "cpu/ops/gemm/blocks.h"

namespace tarry::cpu::attention {

class HalfTask : public Task<float, uint16_t> {
 public:
  // Gives `p` the kernels that these tasks need.
  static void prepare(Problem& p, KernelCache& kernels);
  // A matrix with a row for each key and a column for each feature, with room for whole tiles.
  static Matrix<float> shape_of_key_sums(const Problem& p);
  static int64_t rows_of_key_sums(const Problem& p);

  HalfTask(const Problem& p, const Routine::Frame& frame, int64_t number, int64_t parts);

  void forward();
  // Writes the gradient of its queries, and its share of those of the keys and values.
  void backward(Matrix<float> dk, Matrix<float> dv);
  void narrow(Matrix<const float> sums, int64_t rows, Matrix<uint16_t> to) const;

 private:
  // A right-hand matrix.
  struct Packed {
    gemm::PanelFormat format;
    std::byte* data;
  };

  Packed pack(Matrix<const uint16_t> b, int64_t depth, int64_t columns, Workspace& workspace) const;
  // sums = a @ b, or sums += a @ b, using only `b`'s first `columns` columns and `depth` rows.
  template <class A>
  void multiply(Matrix<const A> a, const Packed& b, Matrix<float> sums, int64_t rows,
                int64_t columns, int64_t depth, bool accumulates = false) const;
  static void multiply(const gemm::StagedRows& a, const Packed& b, Matrix<float> sums, int64_t rows,
                       int64_t columns, bool accumulates);
  Matrix<float> new_rows();
  Matrix<const float> widen(Matrix<const uint16_t> x, int64_t rows, Matrix<float> to) const;
};

}  // namespace tarry::cpu::attention
