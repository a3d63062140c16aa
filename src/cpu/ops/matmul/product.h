// The operands of a Matmul, as strided matrices.
#pragma once

#include <array>
#include <vector>

#include "cpu/ops/matmul/panels.h"

namespace tarry::cpu {

// c[m, n] = a[m, k] @ b[k, n] + bias.
template <class T>
struct Product {
  Matrix<const T> a;
  Matrix<const T> b;
  Matrix<const T> bias;  // has no data if there is none
  Matrix<T> c;
  int64_t m, n, k;

  Product part(int64_t i, int64_t rows, int64_t j, int64_t columns) const {
    return {a.from(i, 0), b.from(0, j), bias.from(i, j), c.from(i, j), rows, columns, k};
  }

  void add(Matrix<const T> addend) const { add_rows(addend, m, n, c); }
};

// The shapes and strides of a batch of products, which get their addresses when they run.
template <class T>
struct Batch {
  Product<T> first;  // with no addresses
  int64_t count = 1;
  std::array<int64_t, 3> strides{};  // from one product to the next, in a, b and the bias

  explicit Batch(const std::vector<ArrayType>& operands) {
    const size_t row = operands[0].shape.size() - 2;
    const auto matrix = [&]<class U>(Matrix<U>& to, size_t i) {
      if (i >= operands.size()) return;
      const ArrayType& x = operands[i];
      to = {nullptr, x.strides[row], x.shape.back() == 1 ? 1 : x.strides.back()};
      strides[i] = x.strides[0];
    };
    const int64_t n = operands[1].shape.back();
    first = {
        .c = {nullptr, n, 1}, .m = operands[0].shape[row], .n = n, .k = operands[0].shape.back()};
    matrix(first.a, 0);
    matrix(first.b, 1);
    matrix(first.bias, 2);
    if (row > 0) count = operands[0].shape[0];
  }

  // Product `i` of the batch, at the addresses of one run.
  Product<T> in(const Routine::Frame& frame, int64_t i) const {
    Product<T> p = first;
    p.a.data = reinterpret_cast<const T*>(frame.operands[0]) + i * strides[0];
    p.b.data = reinterpret_cast<const T*>(frame.operands[1]) + i * strides[1];
    if (frame.operands.size() == 3)
      p.bias.data = reinterpret_cast<const T*>(frame.operands[2]) + i * strides[2];
    p.c.data = reinterpret_cast<T*>(frame.results[0]) + i * p.m * p.n;
    return p;
  }
};

}  // namespace tarry::cpu
