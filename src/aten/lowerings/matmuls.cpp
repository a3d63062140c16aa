// Matmuls. Those of 8-bit and 4-bit integers become the plain arithmetic that they stand
// for, which the CPU engine recognises and runs with integer kernels.
#include <ATen/Version.h>

#include "aten/record/lowering.h"
#include "runtime/processor.h"

namespace tarry::aten {
namespace {

Expr product_of(const Expr& a, const Expr& b, int rank) {
  require((is_float(a.dtype()) || a.dtype() == DType::I32) && a.rank() == rank && b.rank() == rank);
  return matmul(a, b);
}

// beta * bias + alpha * (a @ b), where a beta of 0 ignores even NaN.
Expr scaled_product(Call& call, const Expr& bias, const Expr& a, const Expr& b, int rank) {
  const double beta = call[3].toScalar().toDouble();
  const double alpha = call[4].toScalar().toDouble();
  const Expr product = product_of(a, b, rank);
  const Expr addend = bias.expand(product.shape());
  require(is_float(a.dtype()) && bias.dtype() == a.dtype() && alpha != 0);
  if (alpha == 1 && (beta == 0 || beta == 1)) return beta == 0 ? product : matmul(a, b, addend);
  require(!is_half(a.dtype()));
  return beta == 0 ? product * alpha : product * alpha + addend * beta;
}

void addmv(Call& call) {
  const Expr vector = call.tensor(2);
  require(vector.rank() == 1 && call.meta(0).dim() <= 1);
  const Expr column =
      scaled_product(call, call.tensor(0).along(0, 2), call.tensor(1), vector.along(0, 2), 2);
  call.result(column.reshape({column.numel()}));
}

void dot(Call& call) {
  const Expr a = call.tensor(0);
  require(a.rank() == 1 && a.type() == call.tensor(1).type());
  call.result(sum(a.widen() * call.tensor(1).widen(), {0}).to(a.dtype()).reshape({}));
}

// Eager wants contiguous rows or columns, which are a multiple of 16 bytes apart.
bool suits_grouped_mm(const at::Tensor& x) {
  if (x.dim() != 2 && x.dim() != 3) return false;
  const auto has_lines = [&](int64_t along, int64_t across) {
    return x.stride(along) == 1 && x.stride(across) >= x.size(along) &&
           x.stride(across) * x.element_size() % 16 == 0;
  };
  return x.stride(-2) == 1 && x.stride(-1) >= x.size(-2) ? has_lines(-2, -1) : has_lines(-1, -2);
}

// Ends that go backwards or too far are left to eager, which takes them as Python's slices do.
Expr grouped_product(Call& call) {
  const Expr a = call.tensor(0);
  const Expr b = call.tensor(1);
  require(is_float(a.dtype()) && a.dtype() != DType::F64 && a.dtype() == b.dtype() &&
          !call.has(3) && (!call.has(4) || known(call[4].toScalarType()) == a.dtype()) &&
          suits_grouped_mm(call.meta(0)) && suits_grouped_mm(call.meta(1)) &&
          a.size(-1) == b.size(-2) && call.has(2) == (a.rank() + b.rank() < 6));
  if (!call.has(2)) {
    require(a.size(0) == b.size(0));
    return matmul(a, b);
  }
  const Expr ends = call.tensor(2);
  const int64_t groups = ends.numel();
  require(ends.type() == ir::Type{DType::I32, {groups}} && (a.rank() == 2 || a.size(0) == groups) &&
          (b.rank() == 2 || b.size(0) == groups));
  const int64_t total = a.rank() == 3 ? b.size(1) : a.size(b.rank() == 3 ? 0 : 1);
  const Expr group = iota(call.builder(), groups);
  const Expr starts = where(eq(group, 0), 0, gather(ends, 0, group - 1));
  check_all((starts <= ends) & (ends <= static_cast<double>(total)));
  const auto product = [&](const Expr& x, const Expr& y, const Dims& shape) {
    return apply(Prim::GroupedMatmul, {x, y, ends}, {{a.dtype(), shape}})[0];
  };
  if (b.rank() == 3) return product(a, b, {a.size(0), b.size(2)});
  if (a.rank() == 2) return product(a, b, {groups, a.size(0), b.size(1)});
  return product(b.permute({1, 0}), a.permute({0, 2, 1}), {b.size(1), a.size(1)}).permute({1, 0});
}

// Eager pads the result's rows to 16 bytes, and such a result is left to it.
void grouped_mm(Call& call) {
  const Expr product = grouped_product(call);
  require(product.size(-1) * size_of(product.dtype()) % 16 == 0);
  call.result(product);
}

void int_mm(Call& call) {
  const Expr a = call.tensor(0);
  const Expr b = call.tensor(1);
  require((a.dtype() == DType::I8 || a.dtype() == DType::U8) && b.dtype() == DType::I8 &&
          a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0));
  call.result(matmul(a.to(DType::I32), b.to(DType::I32)));
}

Expr activations_of(Call& call) {
  Expr x = call.tensor(0);
  require(is_float(x.dtype()) && x.dtype() != DType::F64 && x.rank() == 2 &&
          call.meta(0).stride(1) == 1 && call.meta(1).is_contiguous());
  return x;
}

void weight_int8pack_mm(Call& call) {
  const Expr x = activations_of(call);
  const Expr weights = call.tensor(1);
  const Expr scales = call.tensor(2);
  require(weights.dtype() == DType::I8 && weights.rank() == 2 && weights.size(1) == x.size(1) &&
          scales.type() == ir::Type{x.dtype(), {weights.size(0)}} && call.meta(2).is_contiguous());
  const Expr dequantized = weights.to(DType::F32) * scales.along(0, 2).widen();
  call.result(matmul(x, dequantized.to(x.dtype()).permute({1, 0})));
}

// The floats in one of the vectors that ATen's kernels use on this processor.
int64_t lanes_of_aten(const std::string& instructions) {
  if (instructions == "DEFAULT") return runtime::has_feature("aarch64") ? 4 : 8;
  require(instructions == "AVX512" || instructions == "AVX2" || instructions == "SVE256");
  return instructions == "AVX512" ? 16 : 8;
}

// `_convert_weight_to_int4pack_for_cpu` takes the columns in blocks of four vectors, and each block
// a value of K at a time. With AVX2 or AVX-512, a byte of a whole block holds two columns that are
// half a block apart. Otherwise it holds two neighbours. Gives them as (K, column), from -8 to 7.
Expr unpacked_nibbles(const Expr& packed, int64_t k, int64_t columns) {
  const std::string instructions = at::get_cpu_capability();
  const int64_t block = 4 * lanes_of_aten(instructions);
  ir::Builder& builder = packed.builder();
  ir::ValueId all = builder.add(Prim::Undefined, {}, {DType::I8, {k, columns}});
  const auto unpack = [&](int64_t first, int64_t blocks, int64_t width, bool are_neighbours) {
    if (blocks * width == 0) return;
    const Dims shape{blocks, k, width / 2};
    const ir::Strided bytes{shape, ir::row_major_strides(shape), first * k / 2};
    const Expr x = Expr(builder, builder.view(packed.id(), bytes)).to(DType::F32);
    const Expr high = floor(x * (1. / 16));
    ir::Strided region{shape, {width, columns, are_neighbours ? 2 : 1}, first};
    for (const Expr& nibble : {x - high * 16, high}) {
      all = builder.write(all, (nibble - 8).to(DType::I8).id(), region);
      region.offset += are_neighbours ? 1 : width / 2;
    }
  };
  unpack(0, columns / block, block, !instructions.starts_with("AVX"));
  unpack(columns / block * block, 1, columns % block, true);
  return {builder, all};
}

void weight_int4pack_mm(Call& call) {
  const Expr x = activations_of(call);
  const Expr packed = call.tensor(1);
  const int64_t group = call[2].toInt();
  const Expr pairs = call.tensor(3);
  const int64_t k = x.size(1);
  require(packed.dtype() == DType::U8 && packed.rank() == 2 && 2 * packed.size(1) == k &&
          packed.size(0) % 16 == 0 && call.meta(0).is_contiguous() &&
          (group == 32 || group == 64 || group == 128 || group == 256) && k % group == 0);
  const int64_t columns = packed.size(0);
  const int64_t groups = k / group;
  require(pairs.type() == ir::Type{x.dtype(), {groups, columns, 2}} &&
          call.meta(3).is_contiguous());
  const auto part = [&](int64_t i) { return pairs.narrow(2, i, 1).permute({0, 2, 1}); };
  const Dims grouped{groups, group, columns};
  const Expr integers = unpacked_nibbles(packed, k, columns).reshape(grouped).to(DType::F32);
  const Expr dequantized =
      integers * part(0).expand(grouped).widen() + part(1).expand(grouped).widen();
  call.result(matmul(x, dequantized.to(x.dtype()).reshape({k, columns})));
}

}  // namespace

void add_matmuls(Rules& rules) {
  const std::vector<std::string> scales{"beta", "alpha"};
  for (const int rank : {2, 3}) {
    rules.add(rank == 2 ? "mm" : "bmm",
              [rank](Call& c) { c.result(product_of(c.tensor(0), c.tensor(1), rank)); });
    const auto with_bias = [rank](Call& c) {
      c.result(scaled_product(c, c.tensor(0), c.tensor(1), c.tensor(2), rank));
    };
    rules.add(rank == 2 ? "addmm" : "baddbmm", {with_bias, scales});
  }
  rules.add("addmv", {addmv, scales});
  rules.add("dot", dot);
  rules.add("_grouped_mm", grouped_mm);
  rules.add("_int_mm", int_mm);
  rules.add("_weight_int8pack_mm", weight_int8pack_mm);
  rules.add("_weight_int4pack_mm_for_cpu", weight_int4pack_mm);
}

}  // namespace tarry::aten
