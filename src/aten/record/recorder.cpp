#include "aten/record/recorder.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/record/forward_lines.h"
#include "aten/record/immediate.h"
#include "aten/record/lowering.h"
#include "aten/record/recovery.h"
#include "aten/record/signature.h"
#include "ir/text.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

thread_local int site_scopes = 0;
thread_local const void* last_written = nullptr;  // only compared

constexpr size_t kFewOperands = 16;

bool writes_are_apart(const Arguments& arguments) {
  std::vector<std::pair<const void*, bool>> uses;
  uses.reserve(arguments.operands.size());
  for (size_t i = 0; i < arguments.operands.size(); ++i)
    uses.emplace_back(arguments.operands[i]->storage().unsafeGetStorageImpl(),
                      arguments.written[i]);
  std::ranges::sort(uses);
  const auto clash = [](const auto& a, const auto& b) { return a.first == b.first && b.second; };
  return std::ranges::adjacent_find(uses, clash) == uses.end();
}

// Whether the op writes memory that another of its operands covers. Eager then refuses, or its
// result depends on the order in which its kernel works.
bool has_hazard(const Arguments& arguments, const Signature& signature) {
  const auto& operands = arguments.operands;
  if (operands.size() > kFewOperands && writes_are_apart(arguments)) return false;
  for (size_t w = 0; w < operands.size(); ++w) {
    if (!arguments.written[w]) continue;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (i == w || !operands[i]->is_alias_of(*operands[w])) continue;
      if (arguments.written[i]) return true;
      const ir::Strided target = bytes_of(*operands[w]);
      const ir::Strided source = bytes_of(*operands[i]);
      if (!(signature.op.elementwise && source == target) && may_overlap(source, target))
        return true;
    }
  }
  return false;
}

bool can_wait(const Arguments& arguments, const Signature& signature) {
  return !signature.immediate && !has_hazard(arguments, signature) &&
         std::ranges::all_of(signature.guards,
                             [&](const Guard& g) { return g.holds(arguments.scalars.data()); });
}

// For a copy into a new tensor, as `clone` makes. A sharding also fixes the dtype that is stored.
void inherit_sharding(const at::Tensor& copy, const at::Tensor& original) {
  const ir::Sharding* const chosen = lazy_storage(original).sharding;
  if (chosen != nullptr && Meta::of(copy) == Meta::of(original) &&
      to_ir(c10::toRealValueType(copy.scalar_type())) == chosen->type.dtype &&
      lazy_storage(copy).bytes == chosen->type.bytes() && lazy_storage(copy).sharding == nullptr &&
      !tracer().has_value(lazy_storage(copy)))
    lazy_storage(copy).sharding = chosen;
}

void append(const Arguments& arguments, std::shared_ptr<const Signature> signature,
            bool is_screened, Stack& stack) {
  c10::SmallVector<trace::LazyStorage*, 8> storages;
  c10::SmallVector<runtime::RuntimeScalar, 16> runtime_scalars;
  c10::SmallVector<at::Tensor, 4> results;
  bool does_something = signature->effectful;
  for (size_t i = 0; i < arguments.operands.size(); ++i) {
    const at::Tensor& operand = *arguments.operands[i];
    storages.push_back(&lazy_storage(operand));
    runtime_scalars.push_back(operand.numel() == 0 ? 0 : operand.storage_offset());
    does_something |= arguments.written[i] && operand.numel() > 0;
    if (arguments.written[i]) last_written = operand.unsafeGetTensorImpl();
  }
  runtime_scalars.append(arguments.scalars);
  for (const Meta& meta : signature->result_metas) {
    storages.push_back(&lazy_storage(results.emplace_back(empty_on_device(meta))));
    does_something |= results.back().numel() > 0;
  }

  const Op& op = arguments.op;
  c10::SmallVector<c10::IValue, 4> returns;
  for (size_t r = 0; r < op.returned_argument.size(); ++r) {
    const Signature::Return& returned = signature->returns[r];
    const auto result = [&](int index) { return index < 0 ? at::Tensor() : results[index]; };
    if (op.returned_argument[r] >= 0) {
      returns.push_back(arguments.values[op.returned_argument[r]]);
    } else if (returned.is_list) {
      returns.emplace_back(c10::fmap(returned.results, result));
    } else {
      returns.emplace_back(result(returned.results[0]));
    }
  }
  if (does_something) {
    const trace::DryRun* dry_run = trace::DryRun::current();
    if (dry_run == nullptr || !dry_run->is_quiet)
      ++*(signature->fragment ? op.traced : op.unlowered);
    if (op.copies && trace::LazyStorage::any_is_sharded)
      inherit_sharding(results.empty() ? *arguments.operands[0] : results[0],
                       *arguments.operands.back());
    tracer().record({std::move(signature), storages, runtime_scalars, current_site(), is_screened});
    if (op.copies)
      note_copy(results.empty() ? *arguments.operands[0] : results[0], *arguments.operands.back());
  }
  torch::jit::drop(stack, op.parameters.size());
  for (c10::IValue& value : returns) stack.push_back(std::move(value));
}

Screening screen_indices(const Arguments& arguments, const Signature& signature) {
  Screening verdict = signature.index_ranges.empty() ? Screening::Unknown : Screening::InRange;
  for (const IndexRange& range : signature.index_ranges)
    verdict = std::max(verdict, screen(range, *arguments.operands[range.operand]));
  return verdict;
}

// The call is expected to raise. That is no graph break, even where a region forbids reads.
void run_for_its_error(const Signature& signature, Stack& call) {
  const trace::OutsideRegions outside;
  // An earlier op's failure comes first, as in eager, and must not be given this op's name.
  tracer().flush(trace::Cause::Read);
  tracer().wait();
  try {
    run_immediately(signature.op.handle, call);
  } catch (...) {
    signature.rethrow(std::current_exception(),
                      concat("Raised by ", signature.name(), ", called at ",
                             tracer().frontend().describe(current_site()), '.'));
  }
}

void record_or_run(const Op& op, Stack& stack, bool may_resize) {
  const Arguments arguments(op, std::span(stack).last(op.parameters.size()));
  const bool predictable = !op.immediate && arguments.recordable;
  std::exception_ptr refusal;
  std::shared_ptr<const Signature> signature =
      predictable ? signature_of(arguments, refusal) : nullptr;
  // Where the real operands cannot be tried, the kernel's objection says more than a graph break.
  if (refusal && trace::full_graph_region() != nullptr) std::rethrow_exception(refusal);
  // An op that resizes any other argument may also use what it held.
  may_resize &= !op.parameters.empty() && op.parameters.back().is_out;
  if (signature && !signature->resizes.empty() && may_resize) {
    for (const auto& [operand, meta] : signature->resizes)
      restride(*arguments.operands[operand], meta.sizes, meta.strides);
    return record_or_run(op, stack, false);
  }
  const Screening indices = signature ? screen_indices(arguments, *signature) : Screening::Unknown;
  const bool is_wrong = indices == Screening::OutOfRange;
  if (signature && !is_wrong && signature->resizes.empty() && can_wait(arguments, *signature)) {
    return append(arguments, std::move(signature), indices == Screening::InRange, stack);
  }
  // `arguments` points into the stack, so the call runs on a copy.
  Stack call(arguments.values.begin(), arguments.values.end());
  if (is_wrong) {
    run_for_its_error(*signature, call);
  } else {
    run_immediately(op.handle, call);
  }
  if (predictable && !signature) mark_immediate(arguments);
  torch::jit::drop(stack, op.parameters.size());
  stack.insert(stack.end(), call.begin(), call.end());
}

// That of the first tensor on a device, or else the one that the call names, or the current one.
int device_of(const c10::OperatorHandle& op, const Stack& stack) {
  if (tracer().device_count() == 1) return 0;
  std::optional<c10::Device> named;
  for (const c10::IValue& argument : std::span(stack).last(op.schema().arguments().size())) {
    for (const c10::IValue& value :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (value.isTensor() && value.toTensor().defined() && on_device(value.toTensor()))
        return index_of(value.toTensor().device());
      if (value.isDevice() && value.toDevice().type() == kDeviceType) named = value.toDevice();
    }
  }
  return index_of(named);
}

void fallback(const c10::OperatorHandle& handle, Stack* stack) {
  if (handle.operator_name().name.starts_with("aten::")) return record(handle, stack);
  const OnDevice guard(device_of(handle, *stack));
  run_immediately(handle, *stack);
}

// An op with a composite kernel never reaches a fallback. That is right where the CPU runs the
// same composite, and wrong where the CPU has a kernel of its own or the composite picks by device.
bool needs_own_registration(const c10::OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(kKey)) return false;
  const std::string& name = op.operator_name().name;
  if (find_rule(op.operator_name()) != nullptr || name == "aten::_convolution" ||
      name == "aten::convolution_backward" || name == "aten::mode" || name == "aten::_grouped_mm" ||
      name.starts_with("aten::_grid_sampler_2d_cpu_fallback")) {
    return true;
  }
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         (op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
          op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
}

}  // namespace

trace::Site current_site() {
  const trace::DryRun* dry_run = trace::DryRun::current();
  if (dry_run != nullptr && (dry_run->site != trace::kNoSite || dry_run->is_quiet))
    return dry_run->site;
  // On another thread, backward would only record while this one waits, and outside its regions.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);

  // Every op of one backward pass has the line that started it.
  thread_local int last_pass = -1;
  thread_local trace::Site site = trace::kNoSite;
  const int pass = torch::autograd::get_current_graph_task_id();
  if (site_scopes == 0 && (pass < 0 || pass != last_pass))
    site = tracer().frontend().current_site();
  last_pass = pass;
  return tracer().runner().is_observed() ? with_forward_line(site, pass >= 0) : site;
}

bool is_bare(const at::Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && !tensor._fw_grad(0).defined();
}

bool was_just_written(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl() == last_written;
}

SiteScope::SiteScope() {
  current_site();
  ++site_scopes;
}

SiteScope::~SiteScope() { --site_scopes; }

void record(const c10::OperatorHandle& handle, Stack* stack) {
  const OnDevice guard(device_of(handle, *stack));
  const Op& op = Op::of(handle);
  if (op.may_accumulate)
    forget_a_lost_gradient(torch::jit::peek(*stack, 0, op.parameters.size()).toTensor());
  record_or_run(op, *stack, true);
}

void register_recorder() {
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  const auto recorder = c10::KernelFunction::makeFromBoxedFunction<&record>();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !needs_own_registration(*op)) continue;
    registrations->push_back(
        dispatcher.registerImpl(name, kKey, recorder, std::nullopt, nullptr, "Tarry"));
  }
  registrations->push_back(dispatcher.registerFallback(
      kKey, c10::KernelFunction::makeFromBoxedFunction<&fallback>(), "Tarry"));
}

}  // namespace tarry::aten
