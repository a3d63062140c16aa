// Learns what an op returns by running its CPU kernel on stand-ins for the operands.
//
// Unlike a Meta kernel, this gives eager's own strides and eager's own refusals, and calls no
// Python. It costs one extra run of the op for each new signature, and no memory for the parts of
// the stand-ins that the op only reads or does not touch.
//
// A compiled model is planned at sizes that no memory could hold, and so takes the Meta kernel.
#pragma once

#include <memory>
#include <vector>

#include "aten/record/signature.h"

namespace tarry::aten {

// Null if the kernel refuses, which may be for the shapes or only for the stand-in values. What a
// Meta kernel refuses is for the shapes, and is thrown.
std::shared_ptr<Signature> try_probe(const Arguments& arguments, std::exception_ptr& refusal);

// Whether to run this call at once instead, which is so if it is large and the op's sizes keep
// changing. Asked again about the same signature, it says no.
bool is_too_costly_to_probe(const Arguments& arguments);

// The dtype that `op` returns for one-element operands. `op` takes the leading arguments of the
// call. Throws what the kernel throws.
at::ScalarType probe_dtype(const c10::OperatorHandle& op, const Arguments& arguments);

// The layouts of the tensors that `op`, which takes the leading arguments of the call and writes
// none, returns. Nothing stands for an undefined one. Throws what the kernel throws.
std::vector<std::optional<Meta>> probe_results(const c10::OperatorHandle& op,
                                               const Arguments& arguments);

// The tensors of one return value, with None as an undefined tensor.
std::vector<at::Tensor> tensors_in(c10::IValue value);

}  // namespace tarry::aten
