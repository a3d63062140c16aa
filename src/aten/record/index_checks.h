// Finds a bad index or label at its op's own line, where its value is known already.
//
// This only screens. A call that fails the screen runs at once, and ATen's kernel raises the error.
// One that passes is still checked by the program, as are indices that are yet to be computed.
#pragma once

#include <optional>
#include <vector>

#include "aten/record/arguments.h"

namespace tarry::aten {

// The valid values of one operand: from `lowest` up to, but not including, `limit`.
struct IndexRange {
  int operand;
  int64_t lowest;
  int64_t limit;
  std::optional<int64_t> ignored;  // a label that is valid wherever it lies
  bool first_only = false;         // only the operand's first element is meant
};

// Empty for an op that takes no indices. They depend on nothing but the call's signature.
std::vector<IndexRange> index_ranges(const Arguments& arguments);

// Ordered so that the greatest of a call's verdicts is the call's own.
enum class Screening : uint8_t { InRange, Unknown, OutOfRange };

Screening screen(const IndexRange& range, const at::Tensor& indices);

// PyTorch copies strided indices before it looks them up, and the copy is pending. This notes that
// `to` has the elements of `from`, so that the op that follows can be screened all the same.
void note_copy(const at::Tensor& to, const at::Tensor& from);

}  // namespace tarry::aten
