// The fused attention that `scaled_dot_product_attention` picks when there is no dropout, and that
// of aten/fused/cached_attention.h.
#include <cmath>

#include "aten/fused/cached_attention.h"
#include "aten/record/lowering.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

using ir::AttentionAttrs;

struct Attention {
  Expr q, k, v, mask;
  AttentionAttrs attrs;

  // The query, key and value start at `first`, and the settings at `settings`.
  Attention(Call& call, int first, int settings)
      : q(call.tensor(first)),
        k(call.tensor(first + 1)),
        v(call.tensor(first + 2)),
        mask(call.tensor(settings + 2)) {
    require(call[settings].toDouble() == 0 && is_float(q.dtype()) && q.rank() == 4 &&
            k.rank() == 4);
    require(k.type() == v.type() && k.dtype() == q.dtype() && k.size(0) == q.size(0) &&
            k.size(3) == q.size(3) && q.size(1) % k.size(1) == 0);
    if (mask) {
      const Dims scores{q.size(0), q.size(1), q.size(2), k.size(2)};
      require((mask.dtype() == q.dtype() || mask.dtype() == DType::F32) &&
              (mask.rank() == 2 || mask.rank() == 4) &&
              ir::broadcast_shapes(mask.shape(), scores) == scores);
    }
    attrs.causal = call[settings + 1].toBool();
    attrs.scale = call.has(settings + 3) ? call[settings + 3].toDouble()
                                         : 1 / std::sqrt(static_cast<double>(q.size(3)));
  }

  ir::Type logsumexp() const { return {math_type(q.dtype()), {q.size(0), q.size(1), q.size(2)}}; }
  ir::Type in_order(const ir::Type& type) const {
    return {type.dtype, ir::permuted(type.shape, attrs.order(type.rank()))};
  }
};

void forward(Call& call) {
  Attention a(call, 0, 3);
  // The output is laid out like the query.
  const Dims strides = strides_like(call.meta(0));
  a.attrs.heads_first = strides[1] > strides[2];
  const std::vector<Expr> results =
      apply(Prim::Attention, {a.q, a.k, a.v, a.mask},
            {a.in_order(a.q.type()), a.in_order(a.logsumexp())}, a.attrs.pack());
  call.result(results[0].permute(ir::inverse(a.attrs.order(4))), strides);
  call.result_in_order(results[1], a.attrs.order(3));
}

void backward(Call& call) {
  const Attention a(call, 1, 6);
  const Expr grad = call.tensor(0);
  const Expr out = call.tensor(4);
  require(grad.type() == a.q.type() && out.type() == a.q.type() &&
          call.tensor(5).type() == a.logsumexp());
  const std::vector<ir::Type> types{a.in_order(a.q.type()), a.in_order(a.k.type()),
                                    a.in_order(a.v.type())};
  for (const Expr& gradient :
       apply(Prim::AttentionBackward, {grad, a.q, a.k, a.v, out, call.tensor(5), a.mask}, types,
             a.attrs.pack())) {
    call.result_in_order(gradient, a.attrs.order(4));
  }
}

void attend_to_cache(Call& call, const std::vector<Expr>& rest, const AttentionAttrs& attrs) {
  const Expr q = call.tensor(0);
  require(is_float(q.dtype()));
  std::vector<Expr> operands{q, call.tensor(1), call.tensor(2), call.tensor(3)};
  operands.insert(operands.end(), rest.begin(), rest.end());
  const ir::Type type{q.dtype(), ir::permuted(q.shape(), attrs.order(4))};
  call.result(apply(Prim::RaggedAttention, operands, {type}, attrs.pack())[0]);
}

void cached(Call& call) {
  require(describes_cached_attention(call.arguments().values));
  attend_to_cache(call, {call.tensor(4)}, {.scale = call[5].toDouble()});
}

void paged(Call& call) {
  require(describes_paged_attention(call.arguments().values) && call.meta(1).stride(3) == 1 &&
          call.meta(2).stride(3) == 1);
  attend_to_cache(
      call, {call.tensor(4), call.tensor(5)},
      {.causal = true, .scale = call[6].toDouble(), .paged = true, .window = call[7].toInt()});
}

}  // namespace

void add_attention(Rules& rules) {
  const std::vector<std::string> numbers{"dropout_p", "scale"};
  rules.add("_scaled_dot_product_flash_attention_for_cpu", {forward, numbers});
  rules.add("_scaled_dot_product_flash_attention_for_cpu_backward", {backward, numbers});
  rules.add("tarry::cached_attention", {cached, {"scale"}});
  rules.add("tarry::paged_attention", {paged, {"scale"}});
}

}  // namespace tarry::aten
