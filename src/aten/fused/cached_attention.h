// Attention to a key-value cache that is only partly filled, as two ops without gradients:
//
//   tarry::cached_attention(q, k, v, key_counts, mask, scale)
//   tarry::paged_attention(q, k, v, key_counts, query_ends, block_table, scale, window)
//
// They are the two forms of ir/library.h's RaggedAttention, and give (batch, position, head,
// feature).
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace tarry::aten {

// Whether the op takes arguments of these dtypes and shapes.
bool describes_cached_attention(std::span<const c10::IValue> arguments);
bool describes_paged_attention(std::span<const c10::IValue> arguments);

void define_cached_attention();

}  // namespace tarry::aten
