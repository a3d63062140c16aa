// The gradient of the weights by Winograd's method. In each plane it multiplies
// (output channels x patches) of the output's gradient by (patches x input channels) of the input,
// and then transforms each pair of channels back to a 3 x 3 filter.
#include <atomic>
#include <cmath>

#include "cpu/ops/conv/winograd_grid.h"

namespace tarry::cpu {
namespace winograd {
namespace {

using ir::Dims;

// Recomputing one tap is scalar work. If a panel of filters has more than this many to recompute,
// the operands are sparse, and it is quicker to start again with the direct method.
constexpr int64_t kMaxRecomputedTaps = 8;

// The members' sums are added for this many output channels at a time.
constexpr int64_t kOutputsPerSum = 4;

class WeightGradient {
 public:
  WeightGradient(const Winograd& w, const In& input, const In& gradient, const Out& result)
      : grid_(w, gradient.layout.shape),
        outputs_(result.layout.shape[0]),
        inputs_(result.layout.shape[1]),
        team_(grid_.team_size(inputs_, outputs_)),
        input_(grid_.padded(input, w.padding, kHalo)),
        gradient_(grid_.padded(gradient, {0, 0}, 0)),
        result_(result) {}

  // It shares whichever is smaller: the transformed input, or a set of sums for each thread.
  bool run() {
    if (grid_.count <= team_ * outputs_) {
      run_split_by_outputs();
    } else {
      run_split_by_patches();
    }
    return !has_failed_;
  }

 private:
  // A task takes a slab of output channels through all the patches.
  void run_split_by_outputs() {
    Workspace shared;
    const Planes patches = grid_.whole_input_to_basis(shared, input_);
    const int64_t slab = even_part_size(outputs_, std::min(kSlabRows, ceil_div(outputs_, team_)),
                                        grid_.kernels.lanes);
    run_tasks(grid_.threads, team_, ceil_div(outputs_, slab), [&](int64_t task) {
      if (has_failed_) return;
      const int64_t output = task * slab;
      const int64_t rows = std::min(slab, outputs_ - output);
      Workspace own;
      const Planes gradients(own, grid_.count, conflict_free_stride<float>(rows));
      const Planes sums(own, rows, kPanel);
      grid_.to_basis(grid_.transforms.from_gradient, gradient_, 0, grid_.count, output, rows,
                     gradients);
      for (int64_t input = 0; input < inputs_; input += kPanel) {
        grid_.multiply(
            gradients, patches.from(0, input), sums,
            {.m = rows, .n = inputs_from(input), .k = grid_.count, .transposes_a = true});
        store_filters(sums, output, rows, input);
      }
    });
  }

  // Each member of the team sums over its share of the patches. Then the members' sums are added.
  void run_split_by_patches() {
    Workspace shared;
    const int64_t width = round_up(inputs_, grid_.kernels.lanes);
    const Planes sums(shared, team_ * outputs_, width);
    run_tasks(grid_.threads, team_, team_, [&](int64_t member) {
      sum_patches(grid_.count * member / team_, grid_.count * (member + 1) / team_,
                  sums.from(member * outputs_, 0));
    });
    run_tasks(grid_.threads, team_, ceil_div(outputs_, kOutputsPerSum), [&](int64_t task) {
      const int64_t output = task * kOutputsPerSum;
      const int64_t rows = std::min(kOutputsPerSum, outputs_ - output);
      const Planes total = sums.from(output, 0);
      for (int64_t member = 1; member < team_; ++member) {
        const Planes part = total.from(member * outputs_, 0);
        for (int64_t p = 0; p < kPlanes; ++p) add_rows(part[p].read(), rows, width, total[p]);
      }
      for (int64_t input = 0; input < inputs_; input += kPanel)
        store_filters(total.from(0, input), output, rows, input);
    });
  }

  // Transforms and multiplies a block of patches at a time, while they are in the cache.
  void sum_patches(int64_t first, int64_t end, const Planes& sums) const {
    const int64_t block = even_part_size(end - first, kPanel, 1);
    Workspace own;
    const Planes patches(own, block, conflict_free_stride<float>(inputs_));
    const Planes gradients(own, block, conflict_free_stride<float>(outputs_));
    for (int64_t start = first; start < end; start += block) {
      const int64_t count = std::min(block, end - start);
      grid_.to_basis(grid_.transforms.from_input, input_, start, count, 0, inputs_, patches);
      grid_.to_basis(grid_.transforms.from_gradient, gradient_, start, count, 0, outputs_,
                     gradients);
      grid_.multiply(gradients, patches, sums,
                     {.m = outputs_,
                      .n = inputs_,
                      .k = count,
                      .transposes_a = true,
                      .accumulates = start > first});
    }
  }

  // The width of the panel that starts at this input channel.
  int64_t inputs_from(int64_t input) const { return std::min(kPanel, inputs_ - input); }

  // `sums` has a row for each of `outputs` channels from `output` on, and a panel of columns.
  void store_filters(const Planes& sums, int64_t output, int64_t outputs, int64_t input) {
    const int64_t inputs = inputs_from(input);
    Workspace workspace;
    float* const filters = workspace.take<float>(outputs * kTaps * kPanel);  // inputs innermost
    for (int64_t i = 0; i < outputs; ++i) {
      float* const panel = filters + i * kTaps * kPanel;
      Findings findings;
      const Transforms::TransformCall call{.from = sums.from(i, 0).patches(),
                                           .to = {panel, 3 * kPanel, kPanel},
                                           .count = 1,
                                           .channels = inputs,
                                           .findings = findings.lanes.data()};
      grid_.transforms.to_weights(&call);
      if (std::isnan(findings.total()) && !recompute_marked(panel, findings, output + i, input))
        has_failed_ = true;
      if (has_failed_) return;
    }
    const Dims& strides = result_.layout.strides;
    StridedCopy({outputs, inputs, 3, 3}, {kTaps * kPanel, 1, 3 * kPanel, kPanel}, strides)
        .run<float>(grid_.padder.transposer, filters,
                    result_.data + output * strides[0] + input * strides[1]);
  }

  // Replaces the taps that are not finite, which is how the transform marks doubtful ones. Returns
  // false if they are many, or one is still not finite.
  bool recompute_marked(float* panel, const Findings& findings, int64_t output,
                        int64_t input) const {
    const int64_t inputs = inputs_from(input);
    int64_t recomputed = 0;
    for (int64_t lane = 0; lane < grid_.kernels.lanes; ++lane) {
      if (!std::isnan(findings.lanes[lane])) continue;
      for (int64_t j = lane; j < inputs; j += grid_.kernels.lanes) {
        for (int64_t tap = 0; tap < kTaps; ++tap) {
          float& value = panel[tap * kPanel + j];
          if (std::isfinite(value)) continue;
          if (++recomputed > kMaxRecomputedTaps) return false;
          value = direct_sum(output, input + j, tap);
          if (!std::isfinite(value)) return false;
        }
      }
    }
    return true;
  }

  float direct_sum(int64_t output, int64_t input, int64_t tap) const {
    const Dims& x = input_.layout.strides;
    const Dims& g = gradient_.layout.strides;
    const Dims& shape = gradient_.layout.shape;
    double sum = 0;
    for (int64_t n = 0; n < shape[0]; ++n) {
      const Matrix<const float> inputs =
          Matrix<const float>{input_.data + n * x[0] + input, x[2], x[3]}.from(tap / 3, tap % 3);
      const Matrix<const float> gradients{gradient_.data + n * g[0] + output, g[2], g[3]};
      for (int64_t i = 0; i < shape[2]; ++i) {
        for (int64_t j = 0; j < shape[3]; ++j)
          sum += double{*inputs.at(i, j)} * *gradients.at(i, j);
      }
    }
    return static_cast<float>(sum);
  }

  const Grid grid_;
  const int64_t outputs_;  // channels
  const int64_t inputs_;
  const int64_t team_;
  const In input_;
  const In gradient_;
  const Out& result_;
  std::atomic<bool> has_failed_ = false;
};

}  // namespace
}  // namespace winograd

bool Winograd::weight_gradient(const In& input, const In& gradient, const Out& result) const {
  return winograd::WeightGradient(*this, input, gradient, result).run();
}

}  // namespace tarry::cpu
