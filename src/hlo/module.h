// A program in XLA's operations, which StableHLO and HLO text spell in two ways.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/sharding.h"

namespace tarry::hlo {

using ir::Dims;

// The IR's types, in their order, and then those that only XLA needs.
enum class Element : uint8_t {
  Pred,
  U8,
  S8,
  S16,
  S32,
  S64,
  F16,
  BF16,
  F32,
  F64,
  U32,
  U64,
  C64,
  C128
};

inline Element element_of(ir::DType dtype) { return static_cast<Element>(dtype); }
inline bool is_float(Element element) { return element >= Element::F16 && element <= Element::F64; }
// For positions along a dimension of this size.
inline Element index_element(int64_t size) {
  return size <= INT32_MAX ? Element::S32 : Element::S64;
}

struct Shape {
  Element element = Element::F32;
  Dims dims;

  static Shape of(const ir::Type& type) { return {element_of(type.dtype), type.shape}; }
  bool operator==(const Shape&) const = default;
};

// What each keeps in `lists` is in brackets, and in `word` after a colon.
enum class Op : uint8_t {
  Parameter,    // [number]
  Constant,     // [an integer, or the bits of a double]; rank 0
  Elementwise,  // : its name in StableHLO
  Compare,      // : EQ, NE, LT, LE or GT
  Barrier,      // gives its operands, once all of them are computed
  Constraint,   // gives its operand, with `sharding`
  Unsharded,    // [dims]: gives its operand, whole along those and sharded freely along the others
  RoundToBfloat,
  Iota,  // [dim]
  Reshape,
  Broadcast,     // [dims]
  Transpose,     // [order]
  Reverse,       // [dims]
  Slice,         // [starts] [limits]
  Pad,           // [low] [high]
  Concatenate,   // [dim]
  DynamicSlice,  // (x, starts...)
  DynamicUpdate,
  Gather,   // [offset dims] [collapsed dims] [index map] [slice sizes]; index vectors come last
  Scatter,  // [window dims] [inserted dims] [index map]; likewise
  Reduce,   // [dims]
  ReduceWindow,  // [size] [stride] [dilation] [low] [high]
  Sort,          // [dim]; stable
  Dot,           // [batch dims] [left contracting] [right contracting]
  // [stride] [low] [high] [input dilation] [kernel dilation] [feature groups, batch groups]
  // : the dimensions of its operands and result, like bf01_oi01->bf01
  Convolution,
  Fft,    // [lengths] : RFFT or IRFFT
  While,  // its condition is the computation after its body
  // [has a side effect] and, if it chooses them, [each result's minor-to-major order] : its target
  CustomCall,
  // Along dimension 0. [the replicas of each group, one group after another] [a group's size]
  AllReduce,
  ReduceScatter,
  AllGather,
  AllToAll,
};

struct Ref {
  int instruction = -1;
  int result = 0;
};

struct Instruction {
  Op op = Op::Parameter;
  std::vector<Shape> results;
  std::vector<Ref> operands;
  std::vector<Dims> lists;
  std::string word;
  int body = -1;         // the computation that it applies
  int origin = -1;       // as in the IR
  bool is_root = false;  // it stays even if nothing uses it
  const ir::Sharding* sharding = nullptr;
  std::string backend_config;  // of a custom call
};

struct Computation {
  std::vector<Instruction> instructions;  // each after its operands, and the parameters first
  std::vector<Ref> results;

  const Shape& shape(Ref ref) const { return instructions[ref.instruction].results[ref.result]; }
};

// What is known of the device. The defaults give a program that suits any.
struct Target {
  // XLA's CPU compiler accepts a matmul of 16-bit floats with float32 sums, but can run only some.
  bool widens_matmuls = false;
  bool has_wide_integers = false;  // whether it multiplies 64 bits, which a TPU does not
  bool is_cuda = false;
  int compute_capability = 0;  // like 90 for an H100, or 0 if cuDNN is not to be called by name
};

struct Module {
  Computation main;
  std::vector<Computation> bodies;
  std::vector<int> aliased_result;  // by parameter: the result that may take its memory, or -1
  // By result. The compiler chooses where there is none.
  std::vector<const ir::Sharding*> result_shardings;
  int partitions = 1;
  int replicas = 1;  // the processes among which its collectives are
  Target target;
  ir::Numerics numerics;
};

struct Location {
  std::string op;
  std::string file;
  int line = 0;
};

// `locations` is by origin, and may be empty.
std::string to_stablehlo(const Module& module, const std::vector<Location>& locations = {});
std::string to_hlo(const Module& module, const std::vector<Location>& locations = {});

}  // namespace tarry::hlo
