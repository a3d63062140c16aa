// Element types and shapes. Every value is dense and row-major.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ir/small_vector.h"

namespace tarry::ir {

// Compiled models and the C API store these numbers.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, Token };

int size_of(DType dtype);
std::string_view name_of(DType dtype);

inline bool is_float(DType dtype) { return dtype >= DType::F16 && dtype <= DType::F64; }
inline bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
inline bool is_integer(DType dtype) { return dtype >= DType::U8 && dtype <= DType::I64; }

// The type that arithmetic on `dtype` is carried out in. Halves are only stored and converted.
inline DType math_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

// The least and greatest values of an integer or Bool type.
int64_t lowest(DType dtype);
int64_t highest(DType dtype);

// How many bits of a float32 matmul's operands an accelerator must use. The names are XLA's.
enum class Precision : uint8_t { Default, High, Highest };

// PyTorch's settings that change an accelerator's program. The defaults are PyTorch's.
struct Numerics {
  bool operator==(const Numerics&) const = default;

  Precision matmuls = Precision::Highest;
  Precision cudnn_convolutions = Precision::High;
  bool is_deterministic = false;
};

using Dims = SmallVector<int64_t, 6>;

inline int64_t product(const Dims& dims) {
  int64_t result = 1;
  for (int64_t dim : dims) result *= dim;
  return result;
}

struct Type {
  DType dtype = DType::F32;
  Dims shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t numel() const { return product(shape); }
  int64_t bytes() const { return numel() * size_of(dtype); }
  bool operator==(const Type&) const = default;
};

// Like `f32[2,3]`.
std::string to_string(const Type& type);

}  // namespace tarry::ir
