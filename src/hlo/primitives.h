// Each family of the IR's primitives, in XLA's operations.
#pragma once

#include "hlo/array.h"
#include "ir/graph.h"

namespace tarry::hlo {

// arithmetic.cpp
std::string_view name_of(ir::Prim prim, Element element);
Array pointwise(ir::Prim prim, const Shape& result, const Arrays& operands);
Array reduction(ir::Prim prim, const Array& x, const Dims& dims);

// random.cpp: Uniform or Normal.
Array random(ir::Prim prim, const Shape& result, const Array& key, const Array& counter);

// movement.cpp. A `shift` may be null.
Array view(const Array& x, const ir::Strided& region, const Array& shift);
Array write(const Array& x, const Array& update, const ir::Strided& region, const Array& shift);
Array reinterpret(const Array& x, const Shape& result);
// `x` and `index` may have extent 1 where they only repeat.
Array gather(const Array& x, int64_t dim, const Array& index, const Dims& result);
Array scatter(const Array& x, int64_t dim, const Array& index, const Array& update,
              ir::Combine combine);

// library.cpp, attention.cpp and windows.cpp. Operands that are 16-bit floats are multiplied as
// such.
Arrays library(const ir::Node& node, const Arrays& operands, const std::vector<Shape>& results);
// The mask may have extent 1 where it only repeats.
Arrays attention(const ir::Node& node, const Arrays& operands, const std::vector<Shape>& results);
Arrays windowed(const ir::Node& node, const Arrays& operands, const std::vector<Shape>& results);
// Of two batches of matrices, either of which may be transposed. 16-bit floats are summed, and
// given, in float32.
Array product(const Array& a, const Array& b, bool a_transposed = false, bool b_transposed = false);

// cudnn_attention.cpp: like `attention`, with a mask of rank 4 and results that have the heads
// first. Gives nothing for a call that cuDNN's fused kernel does not take.
Arrays cudnn_attention(const ir::Node& node, const Arrays& operands);

// collectives.cpp
Array collective(const ir::Node& node, const Array& x, const Shape& result);

// 16-bit floats are only stored: arithmetic is in float32.
inline Array widen(const Array& x) {
  return x && is_float(x.element()) && x.element() < Element::F32
             ? pointwise(ir::Prim::Convert, {Element::F32, x.dims()}, {x})
             : x;
}

}  // namespace tarry::hlo
