// Attributes of the primitives that are never fused, and how they pack into a node.
#pragma once

#include <bit>
#include <cstdint>

#include "ir/prim.h"
#include "ir/strided.h"

namespace tarry::ir {

// Which operands follow `a` and `b`, in this order. `b` stands for (b - zeros) * scales, where
// those have a row for each group of its rows. If `a` is 8 bits too, it stands for
// (a - row_zeros) * row_scales, where those are one column of bytes and of f32.
struct QuantizedAttrs {
  bool scales = false;
  bool zeros = false;
  bool bias = false;
  bool row_scales = false;
  bool row_zeros = false;
  bool zeros_are_added = false;  // then `b` stands for b * scales + zeros
  bool a_is_zero = false;        // a promise, with which only the sums of b's columns are read
  bool ends = false;             // the last operand, as a GroupedMatmul has it

  Dims pack() const {
    return {scales, zeros, bias, row_scales, row_zeros, zeros_are_added, a_is_zero, ends};
  }
  static QuantizedAttrs unpack(const Dims& attrs) {
    return {attrs[0] != 0, attrs[1] != 0, attrs[2] != 0, attrs[3] != 0,
            attrs[4] != 0, attrs[5] != 0, attrs[6] != 0, attrs[7] != 0};
  }
};

// Which operands follow `update`, in this order. With `picks`, `update` is a table from which they
// gather the updates along `dim`. The updates are multiplied by `scale`, and then by the one
// number `alpha`. `shift` adds to the target's offset.
struct ScatterAttrs {
  int64_t dim = 0;
  Combine combine = Combine::Replace;
  bool picks = false;
  bool scale = false;
  bool alpha = false;
  bool shift = false;
  Strided target;  // the view of x

  Dims pack() const;
  static ScatterAttrs unpack(const Dims& attrs);
};

// For convolution and pooling. Operands are (batch, channel, space...). Results that are images
// or weights have their channels last if `channels_last`, and are like the operands otherwise.
struct WindowAttrs {
  Dims size;
  Dims stride;
  Dims padding;
  Dims dilation;
  Dims output_padding;
  int64_t groups = 1;
  bool transposed = false;
  bool ceil_mode = false;
  bool channels_last = false;
  int64_t wanted = 0;  // of a backward pass: bit i is set if gradient i is a result

  Dims pack() const;
  static WindowAttrs unpack(const Dims& attrs);
  // The order of a result's dimensions, in terms of the operands'.
  Dims order(int rank) const;
};

// Operands are (batch, head, position, feature). Results have position before head, except
// that those of rank 4 are like the operands if `heads_first`.
//
// In a RaggedAttention, sequence i has only its first `lengths[i]` keys, and whatever lies beyond
// them has no effect. If it is `paged`, the queries of all the sequences follow each other in a
// batch of one, and `query ends` says where those of each end. The keys and values are then a batch
// of pages, and row i of the block table lists those of sequence i. Its queries are its last
// positions, and are causal. A query of no sequence gets zeros. All the integers are s32, and are
// clamped.
struct AttentionAttrs {
  bool causal = false;
  double scale = 1;
  bool heads_first = false;
  bool paged = false;
  int64_t window = 0;  // if it is paged and this is not 0, the most keys that one query sees

  Dims pack() const { return {causal, std::bit_cast<int64_t>(scale), heads_first, paged, window}; }
  static AttentionAttrs unpack(const Dims& attrs) {
    return {attrs[0] != 0, std::bit_cast<double>(attrs[1]), attrs[2] != 0, attrs[3] != 0, attrs[4]};
  }
  Dims order(int rank) const;
};

// The results are as long as the operand along `dim`, or else are its first few in that order.
struct SortAttrs {
  int64_t dim = 0;
  bool descending = false;
  bool partial = false;  // then equal elements come in any order
  bool ordered = true;   // otherwise all of them may, or in a whole sort the equal ones

  Dims pack() const { return {dim, descending, partial, ordered}; }
  static SortAttrs unpack(const Dims& attrs) {
    return {attrs[0], attrs[1] != 0, attrs[2] != 0, attrs[3] != 0};
  }
};

// Over the last `rank` dimensions of the reals, and unscaled in both directions.
struct FftAttrs {
  int64_t rank = 1;
  bool inverse = false;

  Dims pack() const { return {rank, inverse}; }
  static FftAttrs unpack(const Dims& attrs) { return {attrs[0], attrs[1] != 0}; }
};

}  // namespace tarry::ir
