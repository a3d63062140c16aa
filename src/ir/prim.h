// The primitives. Operands are in parentheses and attributes in brackets.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace tarry::ir {

enum class Prim : uint8_t {
  Input,      // [index]: one of the program's buffers
  Scalar,     // [index]: one of its runtime scalars, as an s64 or f64
  Constant,   // [bits]: rank 0; an integer, or the bits of a double
  Undefined,  // memory that nothing has written
  Token,      // the start of the chain of effects

  View,     // (x, shift?) [offset, strides...]: x's row-major elements; `shift` adds to `offset`
  Write,    // (x, update, shift?) [offset, strides...]: x with such a view replaced
  Bitcast,  // (x): the same bytes as another dtype

  Iota,     // each element's row-major position
  Uniform,  // (key, counter): in [0, 1), from Philox at counter + position
  Gather,   // (x, index) [dim]: as torch.gather, with indices clamped

  // Pointwise. Each operand has the result's shape, or rank 0.
  Convert,
  Neg,
  Abs,
  Not,
  Floor,
  Ceil,
  Trunc,
  Round,  // to even
  Sqrt,
  Exp,
  Log,
  Tanh,
  Erf,
  Sin,
  Cos,
  Expm1,
  Log1p,
  Log2,
  Log10,
  Tan,
  Asin,
  Acos,
  Atan,
  Sinh,
  Cosh,
  Add,
  Sub,
  Mul,
  Div,  // integers truncate; dividing one by zero gives some value
  Rem,  // has the dividend's sign
  Pow,
  Atan2,
  Max,  // NaN wins
  Min,
  And,
  Or,
  Xor,
  Eq,
  Ne,
  Lt,
  Le,
  Select,  // (condition, a, b)
  Fma,     // (a, b, c): a * b + c, rounded once

  // (x) [dims...]: the reduced dimensions stay, with extent 1.
  ReduceSum,
  ReduceProd,
  ReduceMax,
  ReduceMin,

  // Never fused: each runs as a routine. Their attributes are described in library.h.
  // (a, b, bias?): two matrices, or two batches of them. If `a` is 16-bit floats, the CPU engine
  // may leave `b` or the result in float32.
  Matmul,
  QuantizedMatmul,  // (a, b, ...): the same with `b` in 8 bits; only the CPU engine makes it
  // (a, b, ends): a Matmul for each group. `ends` is s32, and says where each ends: among the rows
  // of `a` if `b` is a batch, and else along K, in which case the result is a batch.
  GroupedMatmul,
  Convolution,          // (x, weight, bias?)
  ConvolutionBackward,  // (grad, x, weight) -> the wanted ones of (x, weight) gradients
  Attention,            // (q, k, v, mask?) -> (out, logsumexp)
  RaggedAttention,      // (q, k, v, lengths, mask?), or (q, k, v, lengths, query ends, block table)
  AttentionBackward,    // (grad, q, k, v, out, logsumexp, mask?) -> (q, k, v) gradients
  MaxPool,              // (x) -> (out, indices)
  MaxPoolBackward,      // (grad, x, indices)
  Sort,                 // (x) -> (values, indices): with NaN greatest
  // (keys, weights, limits): in each row of f32, marks the keys that a stable sort puts first, as
  // long as their weights add up to at most the row's limit. The last is never marked.
  MarkLeast,
  Fft,      // (x): between reals and the first half of their spectrum, as pairs in a last dimension
  Cumsum,   // (x) [dim]
  Scatter,  // (x, index, update) [dim, Combine]: skips indices that are out of range
  ScatterInto,  // (x, index, update, ...): the same on a view of x; only the CPU engine makes it
  Normal,       // (key, counter): standard normal, from Philox at counter + position
  Shard,        // (x) [id]: x, spread over devices by that Sharding; not for the CPU engine

  Loop,   // see loop.h; not for the CPU engine
  Check,  // (token, ok) -> token: fails the program unless `ok`
  // (storages..., token?) [first runtime scalar, mutated operands...] -> (mutated..., fresh...,
  // token?)
  HostCall,

  // (x, token) -> (result, token): see collective.h; not for the CPU engine
  AllReduce,      // [the pointwise primitive that combines]
  ReduceScatter,  // [likewise]
  AllGather,
  AllToAll,
};

// What a Scatter does with an element and its update.
enum class Combine : uint8_t { Replace, Add, Mul, Max, Min };

enum class Family : uint8_t { Source, Movement, Indexed, Pointwise, Reduction, Library, Effect };

// Which dtypes a pointwise primitive takes.
enum class Domain : uint8_t { Any, Math, Number, Float, Bits };

struct PrimInfo {
  std::string_view name;
  Family family;
  int min_operands;
  int max_operands;
  Domain domain = Domain::Any;
  int cost = 1;  // roughly, in vector instructions
};

const PrimInfo& info(Prim prim);
std::optional<Prim> prim_named(std::string_view name);

inline bool is_comparison(Prim prim) { return prim >= Prim::Eq && prim <= Prim::Le; }
inline bool is_collective(Prim prim) { return prim >= Prim::AllReduce && prim <= Prim::AllToAll; }

// The pointwise primitive that a reduction folds with.
Prim combiner(Prim reduction);

}  // namespace tarry::ir
