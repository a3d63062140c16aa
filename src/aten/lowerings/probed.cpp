#include "aten/lowerings/probed.h"

#include "aten/record/probe.h"

namespace tarry::aten {

Rule probed(Computation compute, std::vector<std::string> specialised) {
  const auto lower = [compute = std::move(compute)](Call& call) {
    const Layouts layouts = probe_results(call.arguments().op.rule->base.value(), call.arguments());
    require(std::ranges::any_of(
        layouts, [](const auto& meta) { return meta && ir::product(meta->sizes) > 0; }));
    const std::vector<Expr> values = compute(call, layouts);
    for (size_t i = 0; i < layouts.size(); ++i) {
      if (!layouts[i]) {
        call.undefined_result();
        continue;
      }
      const trace::TensorType type = layouts[i]->type().as_reals();
      require(type.dtype.has_value());
      if (type.layout.span() == 0) {
        ir::Builder& builder = call.builder();
        call.result({builder, builder.add(Prim::Undefined, {}, {*type.dtype, type.layout.shape})},
                    *layouts[i]);
        continue;
      }
      require(values.at(i) && values[i].shape() == type.layout.shape);
      call.result(values[i].to(*type.dtype), *layouts[i]);
    }
  };
  return {.lower = lower, .specialised = std::move(specialised), .probes = true};
}

Rule probed(std::function<Expr(Call&, const Meta&)> compute, std::vector<std::string> specialised) {
  return probed(
      [compute = std::move(compute)](Call& call, const Layouts& layouts) {
        return std::vector{compute(call, layouts[0].value())};
      },
      std::move(specialised));
}

}  // namespace tarry::aten
