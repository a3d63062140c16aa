// Attention and its gradients. Long sequences go a block of queries at a time, so that only that
// block's scores are ever in memory. Arrays here are (batch, head, position, feature).
#include <limits>

#include "hlo/primitives.h"
#include "ir/library.h"

namespace tarry::hlo {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kMostQueries = 256;
// So few scores are not worth a loop.
constexpr int64_t kFewScores = int64_t{1} << 20;
// Tensor cores take rows in multiples of this.
constexpr int64_t kRowsAtOnce = 8;

// The operands for some consecutive queries. Those that a call lacks are null.
struct Block {
  Array q, mask, grad, out, logsumexp;  // these have a row for each query
  Array k, v;
  Array first;  // the position of the first query

  std::vector<Array*> by_query() { return {&q, &mask, &grad, &out, &logsumexp}; }
  std::vector<Array*> given() {
    std::vector<Array*> all{&q, &mask, &grad, &out, &logsumexp, &k, &v};
    std::erase_if(all, [](const Array* x) { return !*x; });
    return all;
  }

  // The query heads that share a key head are stacked along the positions.
  Array stacked(const Array& x) const {
    return x.reshape({q.size(0), k.size(1), q.size(1) / k.size(1) * q.size(2), x.size(3)});
  }
  Array unstacked(const Array& x) const {
    return x.reshape({q.size(0), q.size(1), q.size(2), x.size(3)});
  }

  Array scores(const ir::AttentionAttrs& attrs) const {
    Array s = unstacked(product(stacked(q), k, false, true)) * attrs.scale;
    if (mask) s = s + widen(mask).to(s.element()).expand(s.dims());
    if (!attrs.causal) return s;
    const auto position = [&](int dim) { return q.writer().iota({Element::S32, s.dims()}, dim); };
    return where(position(3) > position(2) + first, -kInfinity, s);
  }

  // As in eager, a query that may see no key gives zeros.
  Arrays forward(const ir::AttentionAttrs& attrs) const {
    const Array s = scores(attrs);
    const Array highest = reduction(ir::Prim::ReduceMax, s, {3});
    const Array peak = where(eq(highest, -kInfinity), 0, highest);
    const Array weights = exp(s - peak.expand(s.dims()));
    const Array summed = sum(weights, {3});
    const Array total = where(eq(summed, 0), 1, summed);
    const Array mixed = unstacked(product(stacked(weights.to(v.element())), v));
    return {mixed / total.expand(mixed.dims()), peak + log(total)};
  }

  Arrays backward(const ir::AttentionAttrs& attrs) const {
    const Array s = scores(attrs);
    const Array weights = exp(s - logsumexp.expand(s.dims()));
    const Array expected = sum(widen(grad) * widen(out), {3}).expand(s.dims());
    const Array pulls = unstacked(product(stacked(grad), v, false, true));
    const Array slopes = stacked((weights * (pulls - expected) * attrs.scale).to(q.element()));
    return {unstacked(product(slopes, k)), product(slopes, stacked(q), true),
            product(stacked(weights.to(v.element())), stacked(grad), true)};
  }

  Arrays compute(const ir::AttentionAttrs& attrs) const {
    return grad ? backward(attrs) : forward(attrs);
  }
};

// The first `by_query` results have a row for each query, and the others are sums over them all.
Arrays in_blocks(Block all, const ir::AttentionAttrs& attrs, std::vector<Dims> results,
                 size_t by_query) {
  const int64_t queries = all.q.size(2);
  const int64_t count = (queries + kMostQueries - 1) / kMostQueries;
  if (count == 1 || all.q.numel() / all.q.size(3) * all.k.size(2) <= kFewScores)
    return all.compute(attrs);
  const int64_t rows =
      ((queries + count - 1) / count + kRowsAtOnce - 1) / kRowsAtOnce * kRowsAtOnce;

  // The added queries have no gradient, and their results are cut off.
  for (Array* x : all.by_query()) {
    if (*x && x->size(2) > 1) *x = x->lengthen(2, count * rows);
  }
  Arrays state;
  for (size_t i = 0; i < results.size(); ++i) {
    if (i < by_query) results[i][2] = count * rows;
    state.push_back(widen(all.q).constant(0).expand(results[i]));
  }
  for (const Array* x : all.given()) state.push_back(*x);
  state = all.q.writer().loop(count, state, [&](const Array& index, Arrays next) {
    Block block = all;
    size_t taken = results.size();
    for (Array* x : block.given()) *x = next[taken++];
    block.first = index * static_cast<double>(rows);
    for (Array* x : block.by_query()) {
      if (*x && x->size(2) > 1) *x = x->narrow(2, block.first, rows);
    }
    if (block.grad && count * rows > queries) {
      // Nor may their weights overflow, since infinity times zero would spoil the sums.
      const Array position = index.writer().iota({Element::S32, block.logsumexp.dims()}, 2);
      block.logsumexp =
          where(position + block.first < static_cast<double>(queries), block.logsumexp, kInfinity);
    }
    const Arrays parts = block.compute(attrs);
    for (size_t i = 0; i < parts.size(); ++i)
      next[i] = i < by_query ? next[i].paste(2, block.first, parts[i]) : next[i] + parts[i];
    return next;
  });
  state.resize(results.size());
  for (size_t i = 0; i < by_query; ++i) state[i] = state[i].narrow(2, 0, queries);
  return state;
}

Arrays in_plain_operations(const ir::Node& node, const Arrays& in) {
  const auto attrs = ir::AttentionAttrs::unpack(node.attrs);
  const bool is_forward = node.prim == ir::Prim::Attention;
  const size_t first = is_forward ? 0 : 1;
  Block all{.q = in[first],
            .k = in[first + 1],
            .v = in[first + 2],
            .first = in[0].writer().integer(Element::S32, 0)};
  if (has_mask(node)) all.mask = in.back();
  const Dims heads{all.q.size(0), all.q.size(1), all.q.size(2)};
  const auto with = [&](int64_t features) { return Dims{heads[0], heads[1], heads[2], features}; };
  Arrays out;
  if (is_forward) {
    out = in_blocks(all, attrs, {with(all.v.size(3)), with(1)}, 2);
    out[1] = out[1].reshape(heads);
  } else {
    all.grad = in[0];
    all.out = in[4];
    all.logsumexp = in[5].reshape(with(1));
    out = in_blocks(all, attrs, {all.q.dims(), all.k.dims(), all.v.dims()}, 1);
  }
  return out;
}

}  // namespace

Arrays attention(const ir::Node& node, const Arrays& operands, const std::vector<Shape>& results) {
  const auto attrs = ir::AttentionAttrs::unpack(node.attrs);
  Arrays in = operands;
  if (has_mask(node)) {
    Dims dims = in.back().dims();
    dims.insert(dims.begin(), 4 - dims.size(), 1);
    in.back() = in.back().reshape(dims);
  }
  Arrays out = cudnn_attention(node, in);
  if (out.empty()) out = in_plain_operations(node, in);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = pointwise(ir::Prim::Convert, results[i], {out[i].permute(attrs.order(out[i].rank()))});
  return out;
}

}  // namespace tarry::hlo
