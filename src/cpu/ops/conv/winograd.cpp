// Winograd's forward pass, which also gives the input's gradient. In each plane it multiplies
// (patches x input channels) by (input channels x output channels). The smaller of those two is
// transformed once and shared by all tasks. The other is transformed a block at a time by the task
// that uses it, so that the block is still in the cache.
#include "cpu/ops/conv/winograd.h"

#include <atomic>
#include <cmath>

#include "cpu/ops/conv/winograd_grid.h"

namespace tarry::cpu {
namespace winograd {
namespace {

using ir::Dims;

// With fewer channels on either side, the transforms cost more than the matmuls save.
constexpr int64_t kMinChannels = 16;
// Randomly drawn float32 weights are exactly zero about once in 2^24, which is no mask. So one hole
// is tolerated in this many weights. A hole is a tap of zero in a filter that is not all zeros.
constexpr int64_t kWeightsPerToleratedHole = int64_t{1} << 16;
// The most patches of a task that transforms its own weights. More would push its sums out of L2.
constexpr int64_t kMaxPatchesPerTask = 3 * kSlabRows;
// A block of transformed weights is kPanel inputs by kPanel outputs. Its planes are an odd number
// of cache lines apart.
constexpr int64_t kBlockPlane = kPanel * kPanel + kCacheLineBytes / sizeof(float);
constexpr int64_t kBlockSize = kPlanes * kBlockPlane;

// Most masks hide the same taps of every filter, and this finds them before any work is done.
bool first_filter_has_holes(const In& weights) {
  // Stored weights passed this test when they were packed, and a read would map their plain form.
  if (weights.weights != nullptr && weights.weights->is_stored(PackedKind::Winograd)) return false;
  const Dims& strides = weights.layout.strides;
  int64_t zeros = 0;
  for (int64_t tap = 0; tap < kTaps; ++tap)
    zeros += weights.data[tap / 3 * strides[2] + tap % 3 * strides[3]] == 0 ? 1 : 0;
  return zeros > 0 && zeros < kTaps;
}

class Convolution {
 public:
  // `weights` is (outputs, inputs, 3, 3). If `flips`, each filter is rotated by 180 degrees.
  Convolution(const Winograd& w, const In& input, const Dims& padding, const In& weights,
              bool flips, const float* bias, const Out& result)
      : grid_(w, result.layout.shape),
        weights_(weights),
        flips_(flips),
        outputs_(weights.layout.shape[0]),
        inputs_(weights.layout.shape[1]),
        panels_(ceil_div(outputs_, kPanel)),
        blocks_(ceil_div(inputs_, kPanel)),
        team_(grid_.team_size(inputs_, outputs_)),
        input_(grid_.padded(input, padding, kHalo)),
        result_(result),
        output_(grid_.padder.output_for(
            result, {result.layout.shape[0], outputs_, 2 * grid_.down, 2 * grid_.across})),
        biases_(panels_ * kPanel) {
    if (bias != nullptr) std::copy_n(bias, outputs_, biases_.begin());
  }

  bool run() {
    if (weights_.weights != nullptr && weights_.weights->is_only_being_packed())
      return find_packed() != nullptr && !has_failed();
    if (grid_.count > outputs_) {
      run_with_shared_weights();
    } else {
      run_with_shared_input();
    }
    if (has_failed()) return false;
    grid_.padder.copy_out(output_, result_);
    return true;
  }

 private:
  bool has_failed() const {
    return !is_finite_ || holes_ > outputs_ * inputs_ * kTaps / kWeightsPerToleratedHole;
  }

  // A task takes a slab of patches through every panel of the weights.
  void run_with_shared_weights() {
    Workspace shared;
    float* weights = find_packed();
    if (weights == nullptr) transform_all(weights = shared.take<float>(weights_size()));
    const int64_t slab = even_part_size(
        grid_.count, std::min(kSlabRows, ceil_div(grid_.count, team_)), grid_.kernels.kernel.mr);
    run_tasks(grid_.threads, team_, ceil_div(grid_.count, slab), [&](int64_t task) {
      if (has_failed()) return;
      const gemm::Range range{task * slab, std::min(slab, grid_.count - task * slab)};
      Workspace own;
      const Planes patches(own, range.count, conflict_free_stride<float>(inputs_));
      grid_.to_basis(grid_.transforms.from_input, input_, range.first, range.count, 0, inputs_,
                     patches);
      for (int64_t panel = 0; panel < panels_; ++panel) convolve(patches, range, panel, weights);
    });
  }

  // A task takes some patches through one panel of the weights.
  void run_with_shared_input() {
    Workspace shared;
    const Planes patches = grid_.whole_input_to_basis(shared, input_);
    float* const weights = find_packed();
    const int64_t parts = std::min(
        std::max(ceil_div(grid_.count, kMaxPatchesPerTask), splits_per_job(panels_, team_)),
        ceil_div(grid_.count, 2));
    run_tasks(grid_.threads, team_, parts * panels_, [&](int64_t task) {
      if (has_failed()) return;
      const int64_t start = part_start(grid_.count, 2, task % parts, parts);
      const int64_t end = part_start(grid_.count, 2, task % parts + 1, parts);
      convolve(patches.from(start, 0), {start, end - start}, task / parts, weights);
    });
  }

  // Computes one panel of outputs, a block of kPanel inputs at a time. If `transformed` is null,
  // each block of the weights is transformed just before it is used.
  void convolve(const Planes& patches, gemm::Range range, int64_t panel, float* transformed) {
    Workspace own;
    const Planes sums(own, range.count, kPanel);
    float* block = transformed != nullptr ? transformed + panel * blocks_ * kBlockSize
                                          : own.take<float>(kBlockSize);
    for (int64_t input = 0; input < inputs_; input += kPanel) {
      const Planes weights(block, grid_.kernels.nr(), kBlockPlane);
      const Grid::Matmul matmul{.m = range.count,
                                .n = outputs_in(panel),
                                .k = std::min(kPanel, inputs_ - input),
                                .packed_k = kPanel,
                                .accumulates = input > 0};
      const int64_t steps = grid_.steps_of(matmul);
      gemm::PrefetchStream next_block;
      if (transformed == nullptr) {
        const int64_t holes = weights_to_basis(panel, input, block);
        if (range.first == 0) holes_ += holes;
        next_block = filters_to_prefetch(panel, input + kPanel, steps);
      } else if (block += kBlockSize; block < transformed + weights_size()) {
        next_block = rows_to_prefetch({block, kBlockSize, 1}, 1, kBlockSize, steps);
      }
      grid_.multiply(patches.from(0, input), weights, sums, matmul, next_block);
    }
    store_output(sums, range.first, range.count, panel);
  }

  int64_t weights_size() const { return panels_ * blocks_ * kBlockSize; }
  void transform_all(float* memory) {
    run_tasks(grid_.threads, team_, panels_ * blocks_, [&](int64_t i) {
      holes_ += weights_to_basis(i / blocks_, i % blocks_ * kPanel, memory + i * kBlockSize);
    });
  }

  int64_t outputs_in(int64_t panel) const { return std::min(kPanel, outputs_ - panel * kPanel); }

  const float* first_filter(int64_t panel, int64_t input) const {
    const Dims& strides = weights_.layout.strides;
    return weights_.data + panel * kPanel * strides[0] + input * strides[1];
  }

  // The cached weights in the basis, if there are any. Their count of holes is stored after them.
  float* find_packed() {
    const int64_t size = weights_size();
    if (weights_.weights == nullptr || !weights_.weights->may_be_kept()) return nullptr;
    std::vector<int64_t> key{static_cast<int64_t>(PackedKind::Winograd), flips_};
    for (const Dims& dims : {weights_.layout.shape, weights_.layout.strides})
      key.insert(key.end(), dims.begin(), dims.end());
    Weights::Packing packing{key, (size + 1) * int64_t{sizeof(float)}};
    packing.pack = [&, bytes = packing.bytes] {
      runtime::BufferRef copy = runtime::allocate(bytes);
      auto* const memory = reinterpret_cast<float*>(copy->data());
      // Whatever its gaps held would otherwise go into a compiled model's file.
      if (weights_.weights->is_only_being_packed()) std::fill_n(memory, size, 0.F);
      transform_all(memory);
      memory[size] = static_cast<float>(holes_);
      return copy;
    };
    kept_ = weights_.weights->find(packing);
    auto* const memory = kept_ ? reinterpret_cast<float*>(kept_->data()) : nullptr;
    holes_ = kept_ ? static_cast<int64_t>(memory[size]) : 0;
    return memory;
  }

  static gemm::PrefetchStream rows_to_prefetch(Matrix<const float> x, int64_t rows, int64_t columns,
                                               int64_t steps) {
    return {as_bytes(x).data, columns * int64_t{sizeof(float)}, rows, as_bytes(x).row, steps};
  }

  // Assumes contiguous weights, which come with their first two dimensions swapped if `flips_`.
  gemm::PrefetchStream filters_to_prefetch(int64_t panel, int64_t input, int64_t steps) const {
    const int64_t inputs = std::min(kPanel, inputs_ - input);
    if (inputs <= 0) return {};
    const Matrix<const float> filters{first_filter(panel, input),
                                      weights_.layout.strides[flips_ ? 1 : 0], 1};
    return flips_ ? rows_to_prefetch(filters, inputs, kTaps * outputs_in(panel), steps)
                  : rows_to_prefetch(filters, outputs_in(panel), kTaps * inputs, steps);
  }

  // Fills one block, each of whose planes is the GEMM's panels. Returns the number of holes.
  int64_t weights_to_basis(int64_t panel, int64_t input, float* block) const {
    const Planes to(block, grid_.kernels.nr(), kBlockPlane);
    const int64_t inputs = std::min(kPanel, inputs_ - input);
    const int64_t outputs = outputs_in(panel);
    Workspace workspace;
    float* const filters = workspace.take<float>(inputs * kTaps * kPanel);  // outputs innermost
    if (outputs % grid_.kernels.lanes != 0) std::fill_n(filters, inputs * kTaps * kPanel, 0.F);
    StridedCopy({outputs, inputs, 3, 3}, weights_.layout.strides,
                {1, kTaps * kPanel, 3 * kPanel, kPanel})
        .run(grid_.padder.transposer, first_filter(panel, input), filters);
    const float* const first_tap = flips_ ? filters + (kTaps - 1) * kPanel : filters;
    const int64_t next_tap = flips_ ? -kPanel : kPanel;
    Findings holes;
    for (int64_t j = 0; j < outputs; j += to.row) {
      const Transforms::TransformCall call{
          .from = {first_tap + j, 3 * next_tap, next_tap, kTaps * kPanel},
          .to = to.from(0, j * kPanel).patches(),
          .count = inputs,
          .channels = std::min(to.row, outputs - j),
          .findings = holes.lanes.data()};
      grid_.transforms.from_weights(&call);
    }
    return static_cast<int64_t>(holes.total());
  }

  void store_output(const Planes& sums, int64_t start, int64_t count, int64_t panel) {
    Findings findings;
    grid_.for_rows(output_.read(), start, count, panel * kPanel,
                   [&](const Transforms::Patches& to, int64_t done, int64_t length) {
                     const Transforms::TransformCall call{.from = sums.from(done, 0).patches(),
                                                          .to = to,
                                                          .count = length,
                                                          .channels = outputs_in(panel),
                                                          .bias = biases_.data() + panel * kPanel,
                                                          .findings = findings.lanes.data()};
                     grid_.transforms.to_output(&call);
                   });
    if (std::isnan(findings.total())) is_finite_ = false;
  }

  const Grid grid_;
  const In& weights_;
  const bool flips_;
  const int64_t outputs_;  // channels
  const int64_t inputs_;
  const int64_t panels_;  // of output channels
  const int64_t blocks_;  // of input channels
  const int64_t team_;
  const In input_;
  const Out& result_;
  const Out output_;  // whole patches with their channels last, which may be `result_` itself
  std::vector<float> biases_;
  runtime::BufferRef kept_;  // the weights in the basis
  std::atomic<int64_t> holes_ = 0;
  std::atomic<bool> is_finite_ = true;
};

}  // namespace
}  // namespace winograd

bool Winograd::suits(const ir::WindowAttrs& w, const ArrayType& weights, const ir::Dims& input) {
  using namespace winograd;
  const ir::Dims ones{1, 1};
  if (weights.dtype != ir::DType::F32 || w.stride != ones || w.dilation != ones || w.groups != 1 ||
      weights.shape[2] != 3 || weights.shape[3] != 3 || std::ranges::max(w.padding) > kHalo ||
      std::min(weights.shape[0], weights.shape[1]) < kMinChannels) {
    return false;
  }
  // Costs are in multiplications for each pair of channels, with the transforms counted as such.
  constexpr int64_t kPatchTransformsCost = 2;
  constexpr int64_t kFilterTransformCost = 64;
  const int64_t patches = input[0] * ceil_div(input[2], 2) * ceil_div(input[3], 2);
  const int64_t direct_cost = kTaps * input[0] * input[2] * input[3];
  return (kPlanes + kPatchTransformsCost) * patches + kFilterTransformCost < direct_cost;
}

bool Winograd::forward(const In& input, const In& weights, const float* bias,
                       const Out& result) const {
  return !winograd::first_filter_has_holes(weights) &&
         winograd::Convolution(*this, input, padding, weights, false, bias, result).run();
}

// This is a convolution too: with flipped filters, the roles of the channels swapped, and the
// complementary padding.
bool Winograd::input_gradient(const In& gradient, const In& weights, const float* bias,
                              const Out& result) const {
  const In swapped = with_first_two_swapped(weights);
  const ir::Dims complement{winograd::kHalo - padding[0], winograd::kHalo - padding[1]};
  return !winograd::first_filter_has_holes(weights) &&
         winograd::Convolution(*this, gradient, complement, swapped, true, bias, result).run();
}

}  // namespace tarry::cpu
