// In Winograd's basis a convolution is 16 matrix products, between the squares of the image and the
// kernel. The smaller of those two is transformed once and shared; the other a block at a time, by
// the task that uses it.
#include "cpu/ops/conv/winograd.h"

#include <atomic>
#include <cmath>

#include "cpu/ops/matmul/packed_copy.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using In = Winograd::In;
using Out = Winograd::Out;
using Transforms = WinogradTransforms;
using ir::Dims;

constexpr int64_t kPlanes = 16;
constexpr int64_t kMinChannels = 16;
// Of channels: whole tiles at every vector width.
constexpr int64_t kPanel = 64;
constexpr int64_t kSlab = 8 * kTileRows;

// A matrix for each element of the basis.
struct Planes {
  Planes(float* data, int64_t row, int64_t plane) : data(data), row(row), plane(plane) {}
  Planes(Workspace& workspace, int64_t rows, int64_t row)
      : row(row), plane(conflict_free_stride<float>(rows * row)) {
    data = workspace.take<float>(kPlanes * plane);
  }

  Planes from(int64_t i, int64_t j) const { return {data + i * row + j, row, plane}; }
  Matrix<float> operator[](int64_t p) const { return {data + p * plane, row, 1}; }
  Transforms::Squares squares() const { return {data, 4 * plane, plane, row}; }

  float* data;
  int64_t row;
  int64_t plane;
};

// `kernel` is (outputs, inputs, 3, 3), and is turned half round if `flips`.
struct Convolution {
  In image;
  In kernel;
  bool flips;
  Out features;
  std::vector<float> biases;
  int64_t inputs, outputs, panels, team;

  int64_t columns(int64_t panel) const { return std::min(kPanel, outputs - panel * kPanel); }
  const float* block(int64_t panel, int64_t input) const {
    return kernel.data + panel * kPanel * kernel.layout.strides[0] +
           input * kernel.layout.strides[1];
  }

  template <class Fill>
  PackedCopy<float> keep(PackedFormat form, int64_t count, const Fill& fill) const {
    return {kernel.packed_weights,
            form,
            kernel.data,
            {kernel.layout.shape, kernel.layout.strides, {flips}},
            count,
            fill};
  }

  Prefetcher taps(int64_t panel, int64_t input) const {
    const int64_t rows = std::min(kPanel, inputs - input);
    if (rows <= 0) return {};
    const Matrix<const float> runs{block(panel, input), kernel.layout.strides[flips ? 1 : 0], 1};
    return flips ? Prefetcher(runs, rows, 9 * columns(panel))
                 : Prefetcher(runs, columns(panel), 9 * rows);
  }
};

// What both directions do to the squares that cover some features, which are numbered by image,
// row and column.
class Pass {
 public:
  Pass(const Winograd& w, const Dims& features)
      : w_(w),
        tiles_(*w.blocks.tiles),
        transforms_(*w.transforms),
        threads_(*w.threads),
        padder_{*w.blocks.transposer, threads_},
        down_(ceil_div(features[2], 2)),
        across_(ceil_div(features[3], 2)),
        squares_(features[0] * down_ * across_) {}

  bool convolve(const In& given, const Dims& padding, const In& kernel, bool flips,
                const float* bias, const Out& out) {
    const int64_t outputs = kernel.layout.shape[0];
    const int64_t inputs = kernel.layout.shape[1];
    Convolution c{covered(given, padding, 2),
                  kernel,
                  flips,
                  padder_.output_for(out, {out.layout.shape[0], outputs, 2 * down_, 2 * across_}),
                  std::vector<float>(round_up(outputs, kPanel)),
                  inputs,
                  outputs,
                  ceil_div(outputs, kPanel),
                  team_of(inputs, outputs)};
    if (bias != nullptr) std::copy_n(bias, outputs, c.biases.begin());
    squares_ > outputs ? share_kernel(c) : share_image(c);
    if (finite_) padder_.deliver(c.features, out);
    return finite_;
  }

  bool correlate(const In& given_image, const In& given_features, const Out& out) {
    const int64_t outputs = out.layout.shape[0];
    const int64_t inputs = out.layout.shape[1];
    const In image = covered(given_image, w_.padding, 2);
    const In features = covered(given_features, {0, 0}, 0);
    const int64_t team = team_of(inputs, outputs);
    Workspace shared;
    if (squares_ <= team * outputs) {
      const Planes patches = all_of_image(shared, image, inputs);
      const int64_t height =
          even_part_size(outputs, std::min(kSlab, ceil_div(outputs, team)), tiles_.lanes);
      run_tasks(threads_, team, ceil_div(outputs, height), [&](int64_t task) {
        const int64_t rows = std::min(height, outputs - task * height);
        Workspace own;
        const Planes gradients(own, squares_, conflict_free_stride<float>(rows));
        const Planes sums(own, rows, kPanel);
        enter(transforms_.of_features, features, 0, squares_, task * height, rows, gradients);
        for (int64_t c = 0; c < inputs; c += kPanel) {
          const int64_t columns = std::min(kPanel, inputs - c);
          multiply(gradients, true, patches.from(0, c), false, sums, rows, columns, squares_);
          to_kernel(sums, task * height, rows, c, columns, out);
        }
      });
      return finite_;
    }

    // Each member of the team keeps sums of its own.
    const int64_t width = round_up(inputs, tiles_.lanes);
    const Planes sums(shared, team * outputs, width);
    run_tasks(threads_, team, team, [&](int64_t part) {
      const int64_t first = squares_ * part / team;
      const int64_t end = squares_ * (part + 1) / team;
      const int64_t depth = even_part_size(end - first, kPanel, 1);
      Workspace own;
      const Planes patches(own, depth, conflict_free_stride<float>(inputs));
      const Planes gradients(own, depth, conflict_free_stride<float>(outputs));
      for (int64_t start = first; start < end; start += depth) {
        const int64_t count = std::min(depth, end - start);
        enter(transforms_.of_image, image, start, count, 0, inputs, patches);
        enter(transforms_.of_features, features, start, count, 0, outputs, gradients);
        multiply(gradients, true, patches, start > first, sums.from(part * outputs, 0), outputs,
                 width, count);
      }
    });
    run_tasks(threads_, team, ceil_div(outputs, kTileRows), [&](int64_t task) {
      const int64_t k = task * kTileRows;
      const int64_t rows = std::min(kTileRows, outputs - k);
      for (int64_t i = kPlanes; i < team * kPlanes; ++i)
        add_rows(sums.from(i / kPlanes * outputs + k, 0)[i % kPlanes].read(), rows, width,
                 sums.from(k, 0)[i % kPlanes]);
      for (int64_t c = 0; c < inputs; c += kPanel)
        to_kernel(sums.from(k, c), k, rows, c, std::min(kPanel, inputs - c), out);
    });
    return finite_;
  }

 private:
  void share_kernel(const Convolution& c) {
    const int64_t plane = conflict_free_stride<float>(c.panels * c.inputs * kPanel);
    const int64_t blocks = ceil_div(c.inputs, kPanel / 2);
    const auto transform = [&](float* memory) {
      run_tasks(threads_, c.team, c.panels * blocks, [&](int64_t task) {
        const int64_t panel = task / blocks;
        const int64_t input = task % blocks * kPanel / 2;
        of_kernel(c, panel, input, std::min(kPanel / 2, c.inputs - input),
                  Planes(memory, kPanel, plane).from(panel * c.inputs + input, 0));
      });
    };
    const PackedCopy<float> kept = c.keep(PackedFormat::WinogradWhole, kPlanes * plane, transform);
    Workspace shared;
    const Planes weights(kept.data() ? kept.data() : shared.take<float>(kPlanes * plane), kPanel,
                         plane);
    if (kept.data() == nullptr) transform(weights.data);
    const int64_t height =
        even_part_size(squares_, std::min(kSlab, ceil_div(squares_, c.team)), kTileRows);
    run_tasks(threads_, c.team, ceil_div(squares_, height), [&](int64_t task) {
      const int64_t count = std::min(height, squares_ - task * height);
      Workspace own;
      const Planes patches(own, count, conflict_free_stride<float>(c.inputs));
      const Planes sums(own, count, kPanel);
      enter(transforms_.of_image, c.image, task * height, count, 0, c.inputs, patches);
      for (int64_t panel = 0; panel < c.panels; ++panel) {
        multiply(patches, false, weights.from(panel * c.inputs, 0), false, sums, count,
                 c.columns(panel), c.inputs);
        to_features(c, sums, task * height, count, panel);
      }
    });
  }

  void share_image(const Convolution& c) {
    Workspace shared;
    const Planes patches = all_of_image(shared, c.image, c.inputs);
    const int64_t blocks = ceil_div(c.inputs, kPanel);
    const int64_t plane = conflict_free_stride<float>(kPanel * kPanel);
    const int64_t size = kPlanes * plane;
    const auto transform = [&](int64_t panel, int64_t input, float* to) {
      of_kernel(c, panel, input, std::min(kPanel, c.inputs - input), {to, kPanel, plane});
    };
    const PackedCopy<float> kept =
        c.keep(PackedFormat::WinogradBlocks, c.panels * blocks * size, [&](float* memory) {
          run_tasks(threads_, c.team, c.panels * blocks, [&](int64_t i) {
            transform(i / blocks, i % blocks * kPanel, memory + i * size);
          });
        });
    const int64_t parts = std::max(ceil_div(squares_, 3 * kSlab), splits_per_job(c.panels, c.team));
    run_tasks(threads_, c.team, parts * c.panels, [&](int64_t task) {
      const int64_t panel = task / parts;
      const int64_t start = part_start(squares_, 2, task % parts, parts);
      const int64_t count = part_start(squares_, 2, task % parts + 1, parts) - start;
      Workspace own;
      const Planes sums(own, count, kPanel);
      float* block = kept.data() ? kept.data() + panel * blocks * size : own.take<float>(size);
      for (int64_t input = 0; input < c.inputs; input += kPanel) {
        const Planes weights(block, kPanel, plane);
        if (kept.data()) {
          block += size;
        } else {
          transform(panel, input, block);
        }
        multiply(
            patches.from(start, input), false, weights, input > 0, sums, count, c.columns(panel),
            std::min(kPanel, c.inputs - input),
            kept.data()
                ? Prefetcher(Matrix<const float>{block, 0, 1}, 1, size).keep_up_with(tiles_, count)
                : c.taps(panel, input + kPanel));
      }
      to_features(c, sums, start, count, panel);
    });
  }

  void to_features(const Convolution& c, const Planes& sums, int64_t start, int64_t count,
                   int64_t panel) {
    leave([&](Transforms::Call& call) {
      call.channels = c.columns(panel);
      call.bias = c.biases.data() + panel * kPanel;
      for_rows(c.features.read(), start, count, panel * kPanel, sums, call, call.to, call.from,
               transforms_.to_features);
    });
  }

  int64_t team_of(int64_t inputs, int64_t outputs) const {
    return team_for(threads_, (squares_ + 8) * inputs * outputs * kPlanes / tiles_.lanes / 4);
  }

  // A canvas that holds every square, and `halo` places more.
  In covered(const In& x, const Dims& low, int64_t halo) const {
    const Dims high{2 * down_ + halo - low[0] - x.layout.shape[2],
                    2 * across_ + halo - low[1] - x.layout.shape[3]};
    return padder_.padded(x, low, high, true);
  }

  // Calls `function` on each row of squares, with its two sides set.
  void for_rows(const In& canvas, int64_t start, int64_t count, int64_t channel,
                const Planes& planes, Transforms::Call& call, Transforms::Squares& plain,
                Transforms::Squares& transformed, Transforms::Function function) const {
    const Dims& strides = canvas.layout.strides;
    for (int64_t i = 0; i < count; i += call.count) {
      const int64_t row = (start + i) / across_;
      const int64_t column = (start + i) % across_;
      call.count = std::min(across_ - column, count - i);
      plain = {canvas.data + row / down_ * strides[0] + row % down_ * 2 * strides[2] +
                   column * 2 * strides[3] + channel,
               strides[2], strides[3], 2 * strides[3]};
      transformed = planes.from(i, 0).squares();
      function(&call);
    }
  }

  void enter(Transforms::Function function, const In& canvas, int64_t start, int64_t count,
             int64_t channel, int64_t channels, const Planes& to) const {
    Transforms::Call call{.channels = channels};
    for_rows(canvas, start, count, channel, to, call, call.from, call.to, function);
  }

  template <class Body>
  void leave(const Body& body) {
    std::array<float, kPanel> check{};
    Transforms::Call call{.check = check.data()};
    body(call);
    if (std::any_of(check.begin(), check.begin() + tiles_.lanes,
                    [](float x) { return std::isnan(x); }))
      finite_ = false;
  }

  Planes all_of_image(Workspace& workspace, const In& image, int64_t inputs) const {
    const Planes patches(workspace, squares_, conflict_free_stride<float>(inputs));
    run_ranges(
        threads_, squares_, 4.0 * static_cast<double>(inputs), [&](int64_t start, int64_t end) {
          enter(transforms_.of_image, image, start, end - start, 0, inputs, patches.from(start, 0));
        });
    return patches;
  }

  // Gives a row for each input, and a column for each output.
  void of_kernel(const Convolution& c, int64_t panel, int64_t input, int64_t inputs,
                 const Planes& to) const {
    const int64_t outputs = c.columns(panel);
    Workspace workspace;
    float* const taps = workspace.take<float>(inputs * 9 * kPanel);
    if (outputs % tiles_.lanes != 0) std::fill_n(taps, inputs * 9 * kPanel, 0.F);
    Rearrangement({outputs, inputs, 3, 3}, c.kernel.layout.strides,
                  {1, 9 * kPanel, 3 * kPanel, kPanel})
        .run(padder_.transposer, c.block(panel, input), taps);
    const int64_t step = c.flips ? -kPanel : kPanel;
    const Transforms::Call call{{c.flips ? taps + 8 * kPanel : taps, 3 * step, step, 9 * kPanel},
                                to.squares(),
                                inputs,
                                outputs};
    transforms_.of_kernel(&call);
  }

  // From a row for each output, and a column for each input.
  void to_kernel(const Planes& from, int64_t k, int64_t outputs, int64_t c, int64_t inputs,
                 const Out& out) {
    Workspace workspace;
    float* const taps = workspace.take<float>(outputs * 9 * kPanel);
    leave([&](Transforms::Call& call) {
      call = {from.squares(), {taps, 3 * kPanel, kPanel, 9 * kPanel},        outputs,
              inputs,         reinterpret_cast<const float*>(kZeros.data()), call.check};
      transforms_.to_kernel(&call);
    });
    const Dims& strides = out.layout.strides;
    Rearrangement({outputs, inputs, 3, 3}, {9 * kPanel, 1, 3 * kPanel, kPanel}, strides)
        .run<float>(padder_.transposer, taps, out.data + k * strides[0] + c * strides[1]);
  }

  // Whole vectors are written, so that no lane is left undefined.
  void multiply(const Planes& a, bool transposes, const Planes& b, bool adds, const Planes& c,
                int64_t rows, int64_t columns, int64_t depth, Prefetcher prefetch = {}) const {
    columns = round_up(columns, tiles_.lanes);
    for (int64_t p = 0; p < kPlanes; ++p) {
      const Matrix<const float> left = transposes ? a[p].read().transposed() : a[p].read();
      const Matrix<const float> addend = adds ? c[p].read() : Matrix<const float>();
      for (int64_t j = 0; j < columns; j += tiles_.width) {
        for (int64_t i = 0; i < rows; i += kTileRows) {
          run_tile(tiles_, left.from(i, 0), b[p].read().from(0, j), addend.from(i, j),
                   c[p].from(i, j), std::min(kTileRows, rows - i),
                   std::min(tiles_.width, columns - j), depth, prefetch.next(depth));
        }
      }
    }
  }

  const Winograd& w_;
  const TileKernels& tiles_;
  const Transforms& transforms_;
  const Threads& threads_;
  Padder<float> padder_;
  int64_t down_;
  int64_t across_;
  int64_t squares_;
  std::atomic<bool> finite_ = true;
};

}  // namespace

bool Winograd::suits(const ir::WindowAttrs& w, const ArrayType& kernel, const Dims& image) {
  const Dims ones{1, 1};
  if (kernel.dtype != ir::DType::F32 || w.stride != ones || w.dilation != ones || w.groups != 1 ||
      kernel.shape[2] != 3 || kernel.shape[3] != 3 || std::ranges::max(w.padding) > 2) {
    return false;
  }
  // In vector instructions for each pair of channels, with what the kernel's transform adds.
  const int64_t squares = image[0] * ceil_div(image[2], 2) * ceil_div(image[3], 2);
  return std::min(kernel.shape[0], kernel.shape[1]) >= kMinChannels &&
         (kPlanes + 2) * squares + 64 < 9 * image[0] * image[2] * image[3];
}

bool Winograd::features(const In& image, const In& kernel, const float* bias,
                        const Out& out) const {
  return Pass(*this, out.layout.shape).convolve(image, padding, kernel, false, bias, out);
}

bool Winograd::image(const In& features, const In& kernel, const float* bias,
                     const Out& out) const {
  const In swapped = with_first_two_swapped(kernel);
  return Pass(*this, out.layout.shape)
      .convolve(features, {2 - padding[0], 2 - padding[1]}, swapped, true, bias, out);
}

bool Winograd::kernel(const In& image, const In& features, const Out& out) const {
  return Pass(*this, features.layout.shape).correlate(image, features, out);
}

}  // namespace tarry::cpu
