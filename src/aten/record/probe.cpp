#include "aten/record/probe.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <unordered_map>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "ir/hash.h"
#include "ir/text.h"
#include "runtime/lru.h"
#include "runtime/out_of_memory.h"
#include "trace/tape/dry_run.h"
#include "trace/tape/recording.h"

namespace tarry::aten {
namespace {

// From here on, filling an operand takes longer than a system call or a flush.
constexpr size_t kLargeBytes = 1 << 20;
// A model of fixed sizes has met them all after this many steps.
constexpr int kSettlingSteps = 2;
constexpr size_t kRememberedCalls = 4096;

// Fresh pages read as zeros, and take no memory until they are written.
c10::Storage untouched_zeros(size_t bytes) {
  void* const data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) runtime::throw_out_of_memory(concat("It cannot map ", bytes, " bytes."));
  madvise(data, bytes, MADV_HUGEPAGE);
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::InefficientStdFunctionContext::makeDataPtr(
              data, [bytes](void* p) { munmap(p, bytes); }, c10::kCPU),
          c10::GetCPUAllocator(), true};
}

enum class Contents : uint8_t { Zeros, Ones, None };

at::Tensor stand_in(const Meta& meta, Contents contents) {
  if (contents == Contents::None)
    return at::empty_strided(meta.sizes, meta.strides, at::dtype(meta.dtype).device(at::kMeta));
  const bool ones = contents == Contents::Ones;
  const auto bytes = static_cast<size_t>(meta.type().span_bytes());
  if (!ones && bytes >= kLargeBytes) return tensor_on(untouched_zeros(bytes), meta, 0);
  const at::Tensor flat = at::empty({ir::Strided{meta.sizes, meta.strides}.span()}, meta.dtype);
  if (ones) {
    flat.fill_(1);
  } else if (flat.numel() > 0) {
    std::memset(flat.mutable_data_ptr(), 0, flat.nbytes());
  }
  return tensor_on(flat.storage(), meta, 0);
}

bool may_break_the_graph() {
  const trace::Runner& runner = tracer().runner();
  return trace::DryRun::current() == nullptr && trace::Recording::current() == nullptr &&
         !trace::Tracer::in_region() && runner.jit_mode != trace::JitMode::Always &&
         runner.device_backend().is_on_host();
}

std::shared_ptr<Signature> probe(const Arguments& arguments, Contents contents) {
  auto signature = std::make_shared<Signature>(arguments);
  const HostScope scope;
  std::vector<at::Tensor> operands;
  for (const Meta& meta : signature->operand_metas) operands.push_back(stand_in(meta, contents));
  torch::jit::Stack stack = signature->arguments.fill(operands, arguments.scalars.data());
  arguments.op.call_on_host(stack);

  for (int i = 0; i < std::ssize(operands); ++i) {
    const Meta after = Meta::of(operands[i]);
    if (after != signature->operand_metas[i]) signature->resizes.push_back({i, after});
  }
  for (size_t r = 0; r < stack.size(); ++r) {
    if (arguments.op.returned_argument[r] >= 0) continue;
    Signature::Return& returned = signature->returns[r];
    returned.is_list = stack[r].isList();
    for (const at::Tensor& tensor : tensors_in(stack[r])) {
      returned.results.push_back(tensor.defined() ? signature->add_result(dense_meta(tensor)) : -1);
    }
  }
  signature->effectful = arguments.op.checks_values;
  return signature;
}

}  // namespace

std::shared_ptr<Signature> try_probe(const Arguments& arguments, std::exception_ptr& refusal) {
  if (trace::DryRun::plans_any_sizes()) {
    try {
      return probe(arguments, Contents::None);
    } catch (const c10::NotImplementedError&) {
      throw trace::CaptureRefused(arguments.op.name + " would need ATen's kernels");
    }
  }
  // Zeros are valid indices, and ones are valid divisors and weights.
  std::exception_ptr first;
  for (const Contents contents : {Contents::Zeros, Contents::Ones}) {
    try {
      return probe(arguments, contents);
    } catch (const std::exception&) {
      if (!first) first = std::current_exception();
    }
  }
  refusal = first;
  return nullptr;
}

bool is_too_costly_to_probe(const Arguments& arguments) {
  size_t bytes = 0;
  for (const at::Tensor* operand : arguments.operands) bytes += operand->nbytes();
  // A random op would draw other numbers.
  if (bytes < kLargeBytes || arguments.draw_scalar >= 0 || !may_break_the_graph()) return false;
  struct History {
    int64_t last_step = -1;
    int steps = 0;  // in which the op has had new sizes
  };
  thread_local std::unordered_map<uint64_t, History> histories;
  thread_local runtime::Lru<uint64_t, bool> calls(kRememberedCalls);
  History& history = histories[arguments.op.id];
  const int64_t step = runtime::counter("ExecuteComputation");
  if (std::exchange(history.last_step, step) != step) ++history.steps;
  const uint64_t call = WordsHash()(arguments.key);
  if (history.steps <= kSettlingSteps || calls.find(call) != nullptr) return false;
  calls.insert(call, true);
  return true;
}

at::ScalarType probe_dtype(const c10::OperatorHandle& op, const Arguments& arguments) {
  const HostScope scope;
  std::vector<at::Tensor> operands;
  for (const at::Tensor* operand : arguments.operands) {
    operands.push_back(at::ones(ir::Dims(operand->dim(), 1), operand->scalar_type()));
  }
  torch::jit::Stack stack = ArgumentTemplate(arguments).fill(operands, arguments.scalars.data());
  stack.resize(op.schema().arguments().size());
  for (size_t i = 0; i < stack.size(); ++i) {
    if (arguments.op.parameters[i].is_out) stack[i].toTensor().resize_({0});
  }
  op.callBoxed(stack);
  return stack[0].toTensor().scalar_type();
}

std::vector<std::optional<Meta>> probe_results(const c10::OperatorHandle& op,
                                               const Arguments& arguments) {
  const HostScope scope;
  std::vector<at::Tensor> operands;
  const Contents contents = trace::DryRun::plans_any_sizes() ? Contents::None : Contents::Zeros;
  for (const at::Tensor* operand : arguments.operands)
    operands.push_back(stand_in(Meta::of(*operand), contents));
  torch::jit::Stack stack = ArgumentTemplate(arguments).fill(operands, arguments.scalars.data());
  stack.resize(op.schema().arguments().size());
  Op::of(op).call_on_host(stack);
  std::vector<std::optional<Meta>> metas;
  for (const c10::IValue& result : stack) {
    const at::Tensor& tensor = result.toTensor();
    metas.push_back(tensor.defined() ? std::optional(dense_meta(tensor)) : std::nullopt);
  }
  return metas;
}

std::vector<at::Tensor> tensors_in(c10::IValue value) {
  if (value.isTensorList()) return std::move(value).toTensorVector();
  std::vector<at::Tensor> tensors(1);
  if (value.isTensor()) tensors[0] = std::move(value).toTensor();
  return tensors;
}

}  // namespace tarry::aten
