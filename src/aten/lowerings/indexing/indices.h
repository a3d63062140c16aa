#pragma once

#include "aten/record/lowering.h"

namespace tarry::aten {

// The indices as 64-bit numbers from 0, with a check that they are below `size`. If it `wraps`,
// negative ones count from the end.
inline Expr checked(const Expr& index, int64_t size, bool wraps = false) {
  require(index.dtype() == DType::I64 || index.dtype() == DType::I32);
  const Expr i = index.to(DType::I64);
  const auto limit = static_cast<double>(size);
  check_all((i >= (wraps ? -limit : 0)) & (i < limit));
  return wraps ? where(i < 0, i + limit, i) : i;
}

// Eager's sums of booleans saturate.
inline Expr scatter_add(const Expr& x, int64_t dim, const Expr& index, const Expr& update) {
  require(x.dtype() != DType::Bool);
  return scatter(x, dim, index, update, ir::Combine::Add);
}

}  // namespace tarry::aten
