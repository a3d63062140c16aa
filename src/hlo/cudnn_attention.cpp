// Attention and its gradients by cuDNN's fused kernels, which XLA offers as custom calls. Their
// settings are the JSON of a CudnnfMHABackendConfig, in XLA's backend_configs.proto.
#include <cmath>
#include <limits>
#include <sstream>

#include "hlo/primitives.h"
#include "ir/library.h"
#include "ir/text.h"

namespace tarry::hlo {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int kAmpere = 80;
constexpr int kHopper = 90;

// The kernels take operands with position before head, and give results that lie so in memory.
Array positions_first(const Array& x) { return x.permute({0, 2, 1, 3}); }
Dims result_layout() { return {3, 1, 2, 0}; }

// An additive mask, in a form for which cuDNN gives eager's results. Its softmax cannot be trusted
// with infinities, nor with a huge number such as the least bfloat16, unless that is a power of
// two. So each row whose greatest value is huge is given a modest one, and the keys that a row
// hides get a finite value far below that.
class Mask {
 public:
  Mask(const Array& given, const Array& q, const Array& k)
      : given_(widen(given).expand({given.size(0), given.size(1), q.size(2), k.size(2)})),
        peak_(reduction(ir::Prim::ReduceMax, given_, {3})),
        is_bfloat_(q.element() == Element::BF16) {}

  Array bias() const {
    const Array peak = peaks_like(given_);
    if (!is_bfloat_) {
      const Array raised = where(is_huge(peak), given_ - peak, given_);
      return where(raised < kLeastHalf, kLeastHalf, raised).to(Element::F16);
    }
    const Array huge = where(is_huge(peak) & eq(given_, peak), given_.constant(kAbsorbs), kHides);
    return where(given_ < kHugeBfloat, huge, given_).to(Element::BF16);
  }

  // As in eager, a query that may see no key gives zeros.
  Array without_empty_rows(const Array& x) const {
    return where(eq(peaks_like(x), -kInfinity), 0, x);
  }
  Array logsumexp_from_cudnn(const Array& x) const {
    const Array peak = peaks_like(x);
    return without_empty_rows(where(is_huge(peak), is_bfloat_ ? peak : x + peak, x));
  }
  Array logsumexp_for_cudnn(const Array& x) const {
    const Array peak = peaks_like(x);
    return where(is_huge(peak), is_bfloat_ ? x.constant(kAbsorbs) : x - peak, x);
  }

 private:
  static constexpr double kHugeHalf = -0x1p14;
  static constexpr double kLeastHalf = -65504;
  // In eager, a score that is added to less than this is lost, and so it is with the next.
  static constexpr double kHugeBfloat = -0x1p24;
  static constexpr double kAbsorbs = -0x1p41;
  static constexpr double kHides = -0x1p60;

  Array is_huge(const Array& peak) const {
    return (peak < (is_bfloat_ ? kHugeBfloat : kHugeHalf)) & (peak > -kInfinity);
  }

  Array peaks_like(const Array& x) const {
    const Dims rows{peak_.size(0), peak_.size(1), peak_.size(2)};
    return (x.rank() == 3 ? peak_.reshape(rows) : peak_).expand(x.dims());
  }

  Array given_;
  Array peak_;
  bool is_bfloat_;
};

bool suits(const ir::AttentionAttrs& attrs, const Array& q, const Array& k, const Array& mask) {
  const Module& module = q.writer().module();
  const int capability = module.target.compute_capability;
  // XLA's partitioner would gather the operands of a custom call.
  if (capability < kAmpere || module.partitions > 1) return false;
  if (q.element() != Element::BF16 && q.element() != Element::F16) return false;
  if (q.size(3) % 8 != 0 || q.size(3) > (capability == kHopper ? 256 : 128)) return false;
  if (q.size(2) == 1 || k.size(2) == 1 || !std::isnormal(attrs.scale) || attrs.scale < 0)
    return false;
  return !mask || (!attrs.causal && mask.element() == q.element() && q.size(2) % 2 == 0 &&
                   k.size(2) % 2 == 0);
}

// One of the matmuls within the kernel, by the dimensions that it contracts. Its left operand is
// either the scores, which are (batch, head, query, key), or has position before head.
std::string matmul_config(std::string_view name, int left, int right, bool left_is_scores) {
  return concat(R"(,")", name, R"(_dot_dimension_numbers":{"lhs_contracting_dimensions":[)", left,
                R"(],"rhs_contracting_dimensions":[)", right, R"(],"lhs_batch_dimensions":[0,)",
                left_is_scores ? 1 : 2, R"(],"rhs_batch_dimensions":[0,2]})");
}

std::string config(const ir::AttentionAttrs& attrs, const Array& q, const Array& k,
                   bool is_forward) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text.precision(std::numeric_limits<double>::max_digits10);
  text << R"({"cudnn_fmha_backend_config":{"is_flash_attention":true,"max_seg_per_batch":1)"
       << R"(,"algorithm":{"math_type":"TENSOR_OP_MATH","tuning_knobs":{"17":1,"24":0}})"
       << R"(,"fmha_scale":)" << attrs.scale << R"(,"mask_type":")"
       << (attrs.causal ? "CAUSAL" : "NO_MASK")
       << R"(","intermediate_tensor_shape":{"element_type":")"
       << (q.element() == Element::BF16 ? "BF16" : "F16") << R"(","dimensions":[)"
       << join(Dims{q.size(0), q.size(1), q.size(2), k.size(2)}, ",")
       << R"(],"is_dynamic_dimension":[false,false,false,false])"
       << R"(,"layout":{"minor_to_major":[3,2,1,0]}})";
  if (is_forward) {
    text << matmul_config("bmm1", 3, 3, false) << matmul_config("bmm2", 3, 1, true);
  } else {
    text << matmul_config("bmm1_grad_gemm1", 2, 1, true)
         << matmul_config("bmm1_grad_gemm2", 3, 1, true)
         << matmul_config("bmm2_grad_gemm1", 2, 1, true)
         << matmul_config("bmm2_grad_gemm2", 3, 3, false);
  }
  return text.str() + "}}";
}

}  // namespace

Arrays cudnn_attention(const ir::Node& node, const Arrays& in) {
  const auto attrs = ir::AttentionAttrs::unpack(node.attrs);
  const bool is_forward = node.prim == ir::Prim::Attention;
  const std::span<const Array> qkv = std::span(in).subspan(is_forward ? 0 : 1, 3);
  const Array& q = qkv[0];
  const Array& k = qkv[1];
  if (!suits(attrs, q, k, has_mask(node) ? in.back() : Array())) return {};
  std::optional<Mask> mask;
  if (has_mask(node)) mask.emplace(in.back(), q, k);

  Instruction call{.op = Op::CustomCall,
                   .lists = {{0}},
                   .word = concat("__cudnn$fmha", mask ? "ScaleBias" : "", "Softmax",
                                  is_forward ? "" : "Backward"),
                   .backend_config = config(attrs, q, k, is_forward)};
  const auto add_result = [&](const Shape& shape, const Dims& layout) {
    call.results.push_back(shape);
    call.lists.push_back(layout);
  };
  Arrays operands;
  for (const Array& x : qkv) operands.push_back(positions_first(x));
  if (is_forward) {
    if (mask) operands.push_back(mask->bias());
    add_result(q.shape(), result_layout());
    add_result({Element::F32, {q.size(0), q.size(1), q.size(2)}}, {2, 1, 0});
  } else {
    operands.push_back(mask ? mask->logsumexp_for_cudnn(in[5]) : in[5]);
    operands.push_back(positions_first(in[0]));
    if (mask) operands.push_back(mask->bias());
    operands.push_back(positions_first(in[4]));
    for (const Array& x : qkv) add_result(x.shape(), result_layout());
  }
  // The workspace, whose size XLA fills in.
  add_result({Element::U8, {0}}, {0});
  Arrays results = q.writer().add(std::move(call), operands);
  results.pop_back();
  if (!is_forward || !mask) return results;
  return {mask->without_empty_rows(results[0]), mask->logsumexp_from_cudnn(results[1])};
}

}  // namespace tarry::hlo
