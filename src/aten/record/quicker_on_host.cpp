#include "aten/record/quicker_on_host.h"

#include <algorithm>

#include "aten/record/lowering.h"

namespace tarry::aten {
namespace {

using Given = std::span<const c10::IValue>;

// On fewer elements than this, fusing with its neighbours saves more than any kernel does.
constexpr int64_t kLeastElements = 1 << 14;
constexpr int64_t kLeastPairs = 1 << 19;
constexpr int64_t kLeastCandidates = 1 << 12;
constexpr int64_t kLeastClasses = 32;
// A convolution's vectors run across its output channels, of which this many fill the narrowest.
constexpr int64_t kLeastChannels = 4;

bool flips_rows(Given given) {
  const int64_t rank = given[0].toTensor().dim();
  return std::ranges::any_of(given[1].toIntVector(),
                             [&](int64_t dim) { return dim == -1 || dim == rank - 1; });
}

bool spreads_to_few_channels(Given given) {
  const at::Tensor& weight = given[1].toTensor();
  return given[6].toBool() && given[8].toInt() == 1 && weight.size(1) < kLeastChannels &&
         weight.element_size() > 2;
}

// The input's gradient is such a transposed convolution.
bool has_gradient_of_few_channels(Given given) {
  const at::Tensor& weight = given[2].toTensor();
  return !given[7].toBool() && given[9].toInt() == 1 && weight.size(1) < kLeastChannels &&
         weight.element_size() > 2 && given[10].toBoolList()[0];
}

// Our resampling takes a gather for each element, unless the channels are last.
bool has_rows_of_pixels(Given given) { return given[0].toTensor().stride(-1) == 1; }

bool pools_unevenly(Given given) {
  const at::Tensor& x = given[0].toTensor();
  return has_rows_of_pixels(given) && x.size(-1) % given[1].toIntVector().back() != 0;
}

bool resizes_unevenly(Given given) {
  return has_rows_of_pixels(given) &&
         given[1].toIntVector().back() % given[0].toTensor().size(-1) != 0;
}

bool unpools_unevenly(Given given) {
  return has_rows_of_pixels(given) &&
         given[1].toTensor().size(-1) % given[0].toTensor().size(-1) != 0;
}

// The lowerings of isin and multilabel_margin_loss compare every pair, where ATen sorts the
// candidates, or stops at the last label.
bool has_many_candidates(Given given) {
  const int64_t candidates = given[1].toTensor().numel();
  return candidates >= kLeastCandidates && given[0].toTensor().numel() * candidates >= kLeastPairs;
}

bool has_many_classes(Given given) {
  const at::Tensor& x = given[0].toTensor();
  return x.dim() > 0 && x.size(-1) >= kLeastClasses && x.numel() * x.size(-1) >= kLeastPairs;
}

struct Choice {
  std::string_view op;
  bool (*applies)(Given) = nullptr;  // null if it always does
  bool is_quadratic = false;         // then even small arrays can take long
};

constexpr std::array kChoices = std::to_array<Choice>({
    {"aten::_adaptive_avg_pool2d", pools_unevenly},
    {"aten::_adaptive_avg_pool2d_backward", unpools_unevenly},
    {"aten::_adaptive_avg_pool3d", pools_unevenly},
    {"aten::_adaptive_avg_pool3d_backward", unpools_unevenly},
    {"aten::_embedding_bag"},
    {"aten::_embedding_bag_forward_only"},
    {"aten::_pdist_forward"},
    {"aten::_upsample_nearest_exact2d", resizes_unevenly},
    {"aten::_upsample_nearest_exact3d_backward", has_rows_of_pixels},
    {"aten::atanh"},
    {"aten::bucketize"},
    {"aten::convolution", spreads_to_few_channels},
    {"aten::convolution_backward", has_gradient_of_few_channels},
    {"aten::exp2"},
    {"aten::flip", flips_rows},
    {"aten::grid_sampler_2d"},
    {"aten::isin", has_many_candidates, true},
    {"aten::logaddexp2"},
    {"aten::masked_scatter_"},
    {"aten::multilabel_margin_loss_forward", has_many_classes, true},
    {"aten::reflection_pad1d"},
    {"aten::reflection_pad2d", has_rows_of_pixels},
    {"aten::reflection_pad3d", has_rows_of_pixels},
    {"aten::replication_pad1d"},
    {"aten::replication_pad2d", has_rows_of_pixels},
    {"aten::replication_pad3d", has_rows_of_pixels},
    {"aten::unfold_backward"},
    {"aten::upsample_bicubic2d"},
    {"aten::upsample_bilinear2d", resizes_unevenly},
    {"aten::upsample_linear1d_backward"},
    {"aten::upsample_nearest2d", resizes_unevenly},
    {"aten::upsample_nearest3d_backward", has_rows_of_pixels},
    {"tarry::permutation"},
});

}  // namespace

bool is_quicker_on_host(const Arguments& arguments, const Signature& signature) {
  const std::string& name = arguments.op.rule->base.value().schema().name();
  const auto* const choice = std::ranges::find(kChoices, name, &Choice::op);
  if (choice == kChoices.end()) return false;
  const auto is_large = [](const Meta& meta) { return ir::product(meta.sizes) >= kLeastElements; };
  return (choice->is_quadratic || std::ranges::any_of(signature.operand_metas, is_large) ||
          std::ranges::any_of(signature.result_metas, is_large)) &&
         (choice->applies == nullptr || choice->applies(arguments.values));
}

}  // namespace tarry::aten
