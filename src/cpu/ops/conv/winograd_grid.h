// What Winograd's forward pass and weight gradient share. winograd.h has the vocabulary.
#pragma once

#include <array>
#include <numeric>

#include "cpu/ops/conv/winograd.h"
#include "cpu/ops/gemm/macro_kernel.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::winograd {

using In = Winograd::In;
using Out = Winograd::Out;
using Transforms = WinogradTransforms;

inline constexpr int64_t kPlanes = 16;
inline constexpr int64_t kTaps = 9;
// Channels are taken in panels of this many, which is whole tiles at every vector width.
inline constexpr int64_t kPanel = 64;
// The patches or channels that a task takes together. They are whole tiles and whole vectors.
inline constexpr int64_t kSlabRows = 48;
// A patch of the input is this much higher and wider than its patch of the output.
inline constexpr int64_t kHalo = 2;

// A matrix in each of the planes.
struct Planes {
  Planes(float* data, int64_t row, int64_t plane) : data(data), row(row), plane(plane) {}
  Planes(Workspace& workspace, int64_t rows, int64_t row)
      : row(row), plane(conflict_free_stride<float>(rows * row)) {
    data = workspace.take<float>(kPlanes * plane);
  }

  Planes from(int64_t i, int64_t j) const { return {data + i * row + j, row, plane}; }
  Matrix<float> operator[](int64_t p) const { return {data + p * plane, row, 1}; }
  // Each row, across the planes, as one 4 x 4 patch.
  Transforms::Patches patches() const { return {data, 4 * plane, plane, row}; }

  float* data;
  int64_t row;
  int64_t plane;
};

// Where transforms leave their `findings`: a number for each lane.
struct Findings {
  float total() const { return std::accumulate(lanes.begin(), lanes.end(), 0.F); }

  std::array<float, 16> lanes{};
};

// The patches that cover a convolution's output, numbered by image, then row, then column.
class Grid {
 public:
  Grid(const Winograd& w, const ir::Dims& output)
      : kernels(*w.plan->method(gemm::Packing::F32, kSlabRows).kernels),
        transforms(*w.transforms),
        threads(*w.threads),
        padder{*w.plan->transposer, threads},
        down(ceil_div(output[2], 2)),
        across(ceil_div(output[3], 2)),
        count(output[0] * down * across) {}

  int64_t team_size(int64_t inputs, int64_t outputs) const {
    // Transforming the weights costs about as much as this many more patches.
    constexpr int64_t kWeightsAsPatches = 8;
    constexpr int64_t kMultiplyAddsPerWork = 4;
    const int64_t multiply_adds = (count + kWeightsAsPatches) * inputs * outputs * kPlanes;
    return team_for(threads, multiply_adds / kernels.lanes / kMultiplyAddsPerWork);
  }

  // `x` with its channels last, `low` zeros before it, and enough after it to fill every patch.
  In padded(const In& x, const ir::Dims& low, int64_t halo) const {
    const ir::Dims high{2 * down + halo - low[0] - x.layout.shape[2],
                        2 * across + halo - low[1] - x.layout.shape[3]};
    return padder.padded(x, low, high, true);
  }

  // Splits `patches` patches from `start` on at the ends of the grid's rows. For each part, `body`
  // gets where it lies in `array`, how many patches came before it, and how many it has.
  template <class Body>
  void for_rows(const In& array, int64_t start, int64_t patches, int64_t channel,
                const Body& body) const {
    const ir::Dims& strides = array.layout.strides;
    for (int64_t done = 0; done < patches;) {
      const int64_t row = (start + done) / across;
      const int64_t column = (start + done) % across;
      const int64_t length = std::min(across - column, patches - done);
      const float* const corner = array.data + row / down * strides[0] +
                                  row % down * 2 * strides[2] + column * 2 * strides[3] + channel;
      body(Transforms::Patches{corner, strides[2], strides[3], 2 * strides[3]}, done, length);
      done += length;
    }
  }

  // Gives `to` a row for each patch, and a column for each of `channels` from `channel` on.
  void to_basis(Transforms::Function transform, const In& array, int64_t start, int64_t patches,
                int64_t channel, int64_t channels, const Planes& to) const {
    for_rows(array, start, patches, channel,
             [&](const Transforms::Patches& from, int64_t done, int64_t length) {
               const Transforms::TransformCall call{from, to.from(done, 0).patches(), length,
                                                    channels};
               transform(&call);
             });
  }

  Planes whole_input_to_basis(Workspace& workspace, const In& input) const {
    constexpr double kWorkPerChannel = 4;
    const int64_t channels = input.layout.shape[1];
    const Planes all(workspace, count, conflict_free_stride<float>(channels));
    run_ranges(threads, count, kWorkPerChannel * static_cast<double>(channels),
               [&](int64_t start, int64_t end) {
                 to_basis(transforms.from_input, input, start, end - start, 0, channels,
                          all.from(start, 0));
               });
    return all;
  }

  struct Matmul {
    int64_t m;
    int64_t n;
    int64_t k;
    int64_t packed_k = 0;  // if not 0, each plane of B is the GEMM's panels, of this many rows
    bool transposes_a = false;
    bool accumulates = false;
  };

  int64_t steps_of(const Matmul& how) const {
    return kPlanes * gemm::step_count(kernels.kernel, how.m, ceil_div(how.n, kernels.nr()), how.k);
  }

  // c = a @ b, in every plane. Whole vectors are written, so that no lane is left undefined.
  void multiply(const Planes& a, const Planes& b, const Planes& c, const Matmul& how,
                gemm::PrefetchStream prefetch = {}) const {
    const gemm::PanelFormat format{.width = kernels.nr(),
                                   .group_k = how.packed_k,
                                   .unpacked_row = how.packed_k > 0 ? 0 : as_bytes(b[0]).row};
    for (int64_t p = 0; p < kPlanes; ++p) {
      const Matrix<const float> left = how.transposes_a ? a[p].read().transposed() : a[p].read();
      gemm::multiply_block(kernels, gemm::ABlock::of(left),
                           {as_bytes(b[p]).data, &format, whole_vectors(how.n, kernels.lanes)},
                           {{0, how.m}, {0, how.k}, as_bytes(c[p]), how.accumulates}, &prefetch);
    }
  }

  const gemm::MicroKernels& kernels;
  const Transforms& transforms;
  const Threads& threads;
  const Padder<float> padder;
  const int64_t down;    // patches in a column of one image
  const int64_t across;  // and in a row
  const int64_t count;
};

}  // namespace tarry::cpu::winograd
