// Ops that are lowered by capturing PyTorch's decomposition of them. All their numbers are fixed.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "aten/device/device.h"
#include "aten/lowerings/probed.h"
#include "aten/record/decomposer.h"
#include "trace/tape/dry_run.h"
#include "trace/tape/lower.h"

namespace tarry::aten {
namespace {

// Only those that agree with eager's kernels in the conformance run.
constexpr std::array kOfAnyDtype{"_native_batch_norm_legit.no_stats",
                                 "aminmax",
                                 "bucketize.Tensor",
                                 "channel_shuffle",
                                 "count_nonzero.dim_IntList",
                                 "heaviside",
                                 "im2col",
                                 "linalg_cross",
                                 "narrow_copy",
                                 "nansum",
                                 "pixel_shuffle",
                                 "pixel_unshuffle",
                                 "trace",
                                 "vdot"};
constexpr std::array kOfFloats{"_addmm_activation",
                               "_prelu_kernel",
                               "log_sigmoid_forward",
                               "adaptive_max_pool2d",
                               "multi_margin_loss",
                               "multilabel_margin_loss_forward",
                               "_prelu_kernel_backward",
                               "_weight_norm_interface",
                               "addr",
                               "binary_cross_entropy",
                               "binary_cross_entropy_backward",
                               "col2im",
                               "glu",
                               "glu_backward",
                               "grid_sampler_2d",
                               "hardsigmoid_backward",
                               "hardswish_backward",
                               "log_sigmoid_backward",
                               "logaddexp",
                               "logaddexp2",
                               "mish",
                               "mish_backward",
                               "nll_loss2d_backward",
                               "nll_loss2d_forward",
                               "renorm",
                               "sinc",
                               "special_entr",
                               "special_xlog1py",
                               "unfold_backward",
                               "upsample_bicubic2d",
                               "xlogy.Tensor"};

Decomposer the_decomposer = nullptr;

trace::Root root_of(const at::Tensor& tensor) {
  return {&lazy_storage(tensor), Meta::of(tensor).type(), tensor.storage_offset()};
}

// A function of the call's operands, which gives the results that have elements.
ir::Graph capture(const Arguments& arguments, const Layouts& layouts) {
  const c10::OperatorHandle& op = arguments.op.rule->base.value();
  // Some decompositions come back to their own op.
  thread_local std::vector<c10::OperatorHandle> open;
  require(std::ranges::count(open, op) == 0 && the_decomposer != nullptr);
  open.push_back(op);
  const std::unique_ptr<void, void (*)(void*)> close(&open, [](void*) { open.pop_back(); });

  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  trace::DryRun dry_run;
  dry_run.is_quiet = true;
  std::vector<at::Tensor> operands;
  std::vector<trace::Root> inputs;
  for (const at::Tensor* operand : arguments.operands) {
    const Dims sizes = operand->sizes().vec();
    operands.push_back(
        empty_on_device({operand->scalar_type(), sizes, ir::row_major_strides(sizes)}));
    dry_run.add_input(lazy_storage(operands.back()));
    inputs.push_back(root_of(operands.back()));
  }
  require(arguments.scalars.empty());
  torch::jit::Stack stack = ArgumentTemplate(arguments).fill(operands, nullptr);
  stack.resize(op.schema().arguments().size());
  const std::vector<at::Tensor> tensors = the_decomposer(op, stack);
  std::vector<trace::Root> results;
  for (size_t i = 0; i < layouts.size(); ++i) {
    if (layouts[i] && ir::product(layouts[i]->sizes) > 0) results.push_back(root_of(tensors.at(i)));
  }
  return lower_standalone(*dry_run.tape, inputs, results, true);
}

// 16-bit floats are left to eager's kernels, which round them in places of their own.
std::vector<Expr> decomposed(Call& call, const Layouts& layouts) {
  for (const at::Tensor* operand : call.arguments().operands)
    require(!is_half(known(operand->scalar_type())));
  const ir::Graph graph = capture(call.arguments(), layouts);
  const ir::ValueIds outputs = call.builder().import(graph, [&](const ir::Node& node, const auto&) {
    require(node.prim != Prim::HostCall);
    if (node.prim != Prim::Input) return ir::kNoValue;
    require(node.attrs[0] < std::ssize(call.arguments().operands));
    return call.operand(static_cast<int>(node.attrs[0])).id();
  });
  std::vector<Expr> values;
  auto next = outputs.begin();
  for (const auto& layout : layouts)
    values.push_back(layout && ir::product(layout->sizes) > 0 ? Expr(call.builder(), *next++)
                                                              : Expr());
  return values;
}

}  // namespace

void set_decomposer(Decomposer decomposer) { the_decomposer = decomposer; }

void add_decompositions(Rules& rules) {
  for (const char* name : kOfAnyDtype) rules.add(name, probed(decomposed, {"*"}));
  const auto of_floats = [](Call& call, const Layouts& layouts) {
    require(c10::isFloatingType(layouts[0].value().dtype));
    return decomposed(call, layouts);
  };
  for (const char* name : kOfFloats) rules.add(name, probed(of_floats, {"*"}));
}

}  // namespace tarry::aten
