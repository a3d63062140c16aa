// In inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` each call one op of the
// CPU's. On the device those are recorded as the matmuls and the attention that they stand for.
#pragma once

namespace tarry::aten {

void register_transformer_layers();

}  // namespace tarry::aten
