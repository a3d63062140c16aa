// The kernels here are for tapes that run op by op. They give each sequence to ATen's attention.
#include "aten/fused/cached_attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <limits>

namespace tarry::aten {
namespace {

using at::Tensor;
using Given = std::span<const c10::IValue>;

bool is_integers(const c10::IValue& x, at::IntArrayRef sizes) {
  return x.toTensor().scalar_type() == at::kInt && x.toTensor().sizes() == sizes;
}

bool has_matching_heads(Given given) {
  const Tensor& q = given[0].toTensor();
  const Tensor& k = given[1].toTensor();
  const Tensor& v = given[2].toTensor();
  return q.dim() == 4 && k.dim() == 4 && k.sizes() == v.sizes() && k.numel() > 0 &&
         q.size(3) == k.size(3) && q.size(1) % k.size(1) == 0 && k.dtype() == q.dtype() &&
         v.dtype() == q.dtype();
}

// `q` has a sequence's queries, and its result goes to the same positions of `out`.
void attend(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask,
            double scale, const Tensor& out) {
  const auto results = at::_scaled_dot_product_flash_attention_for_cpu(
      q.contiguous(), k.contiguous(), v.contiguous(), 0, false, mask, scale);
  out.copy_(std::get<0>(results).transpose(1, 2));
}

Tensor zeros_for(const Tensor& q) { return at::zeros(q.transpose(1, 2).sizes(), q.options()); }

Tensor cached_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& key_counts,
                        const std::optional<Tensor>& mask, double scale) {
  TORCH_CHECK(describes_cached_attention(std::array<c10::IValue, 5>{q, k, v, key_counts, mask}),
              "The operands of cached_attention do not match each other");
  Tensor out = zeros_for(q);
  for (int64_t i = 0; i < q.size(0); ++i) {
    const int64_t keys = std::min<int64_t>(key_counts[i].item<int32_t>(), k.size(2));
    if (keys <= 0) continue;
    const auto own = [&](const Tensor& x) { return x.narrow(0, i, 1); };
    std::optional<Tensor> own_mask;
    if (mask)
      own_mask = own(mask->expand({q.size(0), q.size(1), q.size(2), k.size(2)})).narrow(3, 0, keys);
    attend(own(q), own(k).narrow(2, 0, keys), own(v).narrow(2, 0, keys), own_mask, scale, own(out));
  }
  return out;
}

Tensor paged_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& key_counts,
                       const Tensor& query_ends, const Tensor& table, double scale,
                       int64_t window) {
  TORCH_CHECK(describes_paged_attention(std::array<c10::IValue, 8>{q, k, v, key_counts, query_ends,
                                                                   table, scale, window}),
              "The operands of paged_attention do not match each other");
  Tensor out = zeros_for(q);
  const int64_t page = k.size(2);
  for (int64_t i = 0, end = 0; i < table.size(0); ++i) {
    const int64_t start = end;
    end = std::clamp<int64_t>(query_ends[i].item<int32_t>(), start, q.size(2));
    const int64_t keys = std::min<int64_t>(key_counts[i].item<int32_t>(), table.size(1) * page);
    const int64_t queries = std::min(end - start, keys);
    if (queries <= 0) continue;
    const Tensor pages = table[i].narrow(0, 0, (keys + page - 1) / page).clamp(0, k.size(0) - 1);
    const auto own = [&](const Tensor& x) {
      return x.index_select(0, pages).transpose(0, 1).flatten(1, 2).narrow(1, 0, keys).unsqueeze(0);
    };
    const Tensor age = at::arange(keys - queries, keys, pages.options()).unsqueeze(1) -
                       at::arange(keys, pages.options());
    const Tensor mask =
        at::zeros(age.sizes(), q.options())
            .masked_fill_((age < 0) | (age >= (window > 0 ? std::min(window, keys) : keys)),
                          -std::numeric_limits<double>::infinity());
    attend(q.narrow(2, end - queries, queries), own(k), own(v), mask, scale,
           out.narrow(1, end - queries, queries));
  }
  return out;
}

}  // namespace

bool describes_cached_attention(Given arguments) {
  const Tensor& q = arguments[0].toTensor();
  const Tensor& k = arguments[1].toTensor();
  if (!has_matching_heads(arguments) || k.size(0) != q.size(0) ||
      !is_integers(arguments[3], q.size(0)))
    return false;
  if (arguments[4].isNone()) return true;
  const Tensor& mask = arguments[4].toTensor();
  return mask.dim() == 4 && mask.dtype() == q.dtype() &&
         at::is_expandable_to(mask.sizes(), {q.size(0), q.size(1), q.size(2), k.size(2)});
}

bool describes_paged_attention(Given arguments) {
  const at::IntArrayRef table = arguments[5].toTensor().sizes();
  return has_matching_heads(arguments) && arguments[0].toTensor().size(0) == 1 &&
         table.size() == 2 && is_integers(arguments[3], table[0]) &&
         is_integers(arguments[4], table[0]) && is_integers(arguments[5], table) &&
         arguments[6].toDouble() > 0 && arguments[7].toInt() >= 0;
}

void define_cached_attention() {
  static auto* const ours =
      new torch::Library(torch::Library::FRAGMENT, "tarry", std::nullopt, __FILE__, __LINE__);
  ours->def(
      "cached_attention(Tensor q, Tensor k, Tensor v, Tensor key_counts, Tensor? mask, float "
      "scale) -> Tensor");
  ours->def(
      "paged_attention(Tensor q, Tensor k, Tensor v, Tensor key_counts, Tensor query_ends, "
      "Tensor block_table, float scale, int window) -> Tensor");
  ours->impl("cached_attention", c10::DispatchKey::CPU, &cached_attention);
  ours->impl("paged_attention", c10::DispatchKey::CPU, &paged_attention);
}

}  // namespace tarry::aten
