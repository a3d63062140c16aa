// Runs every row of the kernel table that this processor can, over every size of a tile's edges.
// The numbers are small integers, so every sum is exact. B is packed here, from the description in
// panel_format.h alone.
#include <bit>
#include <cstring>
#include <random>

#include "cpu/ops/gemm/staged_rows.h"
#include "jit.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;

constexpr double kUntouched = 12345;

uint16_t half_bits(Packing packing, double x) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(x));
  if (packing == Packing::BF16 || x == 0) return bits >> 16;
  return (bits >> 16 & 0x8000) | ((bits >> 23 & 0xff) - 112) << 10 | (bits >> 13 & 0x3ff);
}

template <class T>
void put(std::byte* at, double x) {
  const auto value = static_cast<T>(x);
  std::memcpy(at, &value, sizeof value);
}

// An array of doubles, floats or int32.
class Numbers {
 public:
  Numbers(DType dtype, int64_t count) : dtype_(dtype), bytes_(count * size_of(dtype)) {}

  std::byte* at(int64_t i) { return bytes_.data() + i * size_of(dtype_); }
  void set(int64_t i, double x) {
    (dtype_ == DType::F64   ? put<double>
     : dtype_ == DType::F32 ? put<float>
                            : put<int32_t>)(at(i), x);
  }
  double get(int64_t i) {
    const auto as = [&]<class T>(T x) {
      return std::memcpy(&x, at(i), sizeof x), static_cast<double>(x);
    };
    return dtype_ == DType::F64 ? as(double{}) : dtype_ == DType::F32 ? as(float{}) : as(int32_t{});
  }

 private:
  DType dtype_;
  std::vector<std::byte> bytes_;
};

enum class ALayout : uint8_t { RowMajor, ColumnMajor, Indexed };

class KernelTrial {
 public:
  KernelTrial(TestJit& jit, const KernelDescriptor& kernel, bool scales_groups, ALayout layout)
      : kernel_(kernel),
        layout_(layout),
        a_is_integers_(!is_float(kernel.a)),
        wide_(kernel.a == DType::F64 ? DType::F64 : DType::F32),
        c_dtype_(scales_groups ? DType::F32 : kernel.accumulator()),
        method_{
            jit.cache.routines<MicroKernels>(
                wide_, MicroKernels::Options{static_cast<uint8_t>(&kernel - kernel_table().data()),
                                             static_cast<uint8_t>(kernel.vectors(jit.target())),
                                             scales_groups, layout == ALayout::Indexed}),
            a_is_integers_ ? Packer(kernel.staged(), kernel.staged(), jit.cache)
                           : Packer(wide_, kernel.a, jit.cache)},
        is_dequantised_(is_integer(kernel.b) && (scales_groups || !a_is_integers_)) {}

  void run_every_edge() {
    const int64_t nr = method_.kernels->nr();
    const TileScope scope(*method_.kernels);
    for (int64_t m = 1; m <= kernel_.mr + 3; ++m) {
      for (int64_t n = 1; n <= 2 * nr + 1; n += kernel_.takes_any_shape() ? 1 : nr)
        ASSERT_NO_FATAL_FAILURE(run(m, n, kernel_.k_step * (1 + (m + n) % 2 * 8 / kernel_.k_step)));
      for (int64_t k = kernel_.k_step; k <= std::max(17, 3 * kernel_.k_step); k += kernel_.k_step)
        ASSERT_NO_FATAL_FAILURE(run(m, nr, k));
    }
    const int64_t streams = method_.kernels->streams();
    if (streams == 1 || layout_ != ALayout::RowMajor) return;
    for (int64_t n = 1; n <= (2 * streams + 1) * nr; ++n)
      ASSERT_NO_FATAL_FAILURE(run(1, n, kernel_.k_step * (1 + n % 11), n % 3 * 64));
  }

 private:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Packs a random B, and returns the N x K values that it stands for.
  std::vector<double> pack_b(const PanelFormat& format, int64_t n, std::byte* panels) {
    std::vector<double> values;
    for (int64_t j = 0; j < n; ++j) {
      std::byte* const panel = panels + j / format.width * format.panel_bytes();
      const int64_t column = j % format.width;
      for (int64_t g = 0; g < format.groups; ++g) {
        const double scale = is_dequantised_ ? draw(1, 2) : 1;
        const double zero = format.has_zeros ? draw(-3, 3) : 0;
        std::byte* const parameter = panel + g * format.parameter_row() + column * kParameterBytes;
        if (is_dequantised_) put<float>(parameter, scale);
        if (format.has_byte_zeros()) {
          put<int8_t>(panel + format.zeros_at() + g * format.width + column, zero);
        } else if (format.has_zeros) {
          put<float>(parameter + format.zeros_at(), zero);
        }
        for (int64_t k = g * format.group_k; k < (g + 1) * format.group_k; ++k) {
          const int x = format.packing == Packing::U4 ? draw(0, 15) : draw(-128, 127);
          const int64_t i = k % format.kr;
          put_in_lane(
              panel + format.elements_at(k - i) + column * format.kr * bits_of(format.packing) / 8,
              i, x);
          values.push_back((x - zero) * scale);
        }
      }
    }
    return values;
  }

  void put_in_lane(std::byte* lane, int64_t i, int x) const {
    switch (kernel_.b) {
      case Packing::F64: return put<double>(lane, x);
      case Packing::F32: return put<float>(lane, x);
      case Packing::I8: return put<int8_t>(lane + i, x);
      case Packing::U4: {
        const int half = kernel_.kr / 2;
        lane[i % half] |= static_cast<std::byte>(x << i / half * 4);
        return;
      }
      default: return put<uint16_t>(lane + 2 * i, half_bits(kernel_.b, x));
    }
  }

  void run(int64_t m, int64_t n, int64_t group_k, std::optional<int64_t> stream_distance = {}) {
    const MicroKernels& kernels = *method_.kernels;
    SCOPED_TRACE(concat("m ", m, ", n ", n, ", k ", group_k));
    const PanelFormat format{.packing = kernel_.b,
                             .has_scales = is_dequantised_,
                             .has_zeros = is_dequantised_ && (a_is_integers_ || n % 2 == 0),
                             .a_is_integers = a_is_integers_,
                             .kr = kernel_.kr,
                             .width = kernels.nr(),
                             .groups = is_dequantised_ ? 2 : 1,
                             .group_k = group_k};
    const int64_t k = format.k();
    const int64_t panels = ceil_div(n, format.width);
    std::vector<std::byte> packed(panels * format.panel_bytes());
    const std::vector<double> b = pack_b(format, n, packed.data());

    // A's rows are apart from each other, and reversed if it is indexed.
    const Matrix<int> strides =
        layout_ == ALayout::RowMajor ? Matrix<int>{{}, k + 3, 1} : Matrix<int>{{}, 1, m + 1};
    std::vector<int64_t> row_offsets;
    std::vector<int64_t> k_offsets;
    for (int64_t i = 0; i < m; ++i)
      row_offsets.push_back((layout_ == ALayout::Indexed ? m - 1 - i : i) * strides.row);
    for (int64_t x = 0; x < k; ++x) k_offsets.push_back(x * strides.column);
    Numbers floats(wide_, (m + 1) * (k + 3));
    std::vector<std::byte> bytes((m + 1) * (k + 3));
    std::vector<double> a;
    Workspace workspace;
    StagedRows staged(method_, format, m, k, workspace);
    const int least = kernel_.a == DType::I8 ? INT8_MIN : 0;
    for (int64_t i = 0; i < m; ++i) {
      const int zero = staged.zeros() != nullptr ? staged.zeros()[i] = least + draw(0, 255) : 0;
      for (const int64_t offset : k_offsets) {
        const int x = a_is_integers_ ? least + draw(0, 255) : draw(-99, 99);
        floats.set(row_offsets[i] + offset, x);
        bytes[row_offsets[i] + offset] = static_cast<std::byte>(x);
        a.push_back(x - zero);
      }
    }
    const int64_t size = size_of(wide_);
    ABlock block{floats.at(0), strides.row * size, strides.column * size, m == 1, true};
    if (layout_ == ALayout::Indexed)
      block = {floats.at(0), 0, 0, m == 1, false, row_offsets.data(), k_offsets.data()};
    if (!kernel_.takes_any_shape()) {
      block = staged.stage({a_is_integers_ ? kernel_.staged() : wide_, {m, strides.row}, {k, 1}},
                           a_is_integers_ ? bytes.data() : floats.at(0), {0, m}, {0, k});
    }

    const int64_t rows = round_up(m, kernel_.mr) + 1;
    const int64_t stride = panels * format.width + 1;
    std::vector<std::byte> column_sums(panels * format.groups * format.parameter_row());
    for (const bool accumulates : {false, true}) {
      Numbers c(c_dtype_, rows * stride);
      for (int64_t i = 0; i < rows * stride; ++i) c.set(i, kUntouched);
      multiply_block(kernels, block, {packed.data(), &format, n, false, 0, column_sums.data()},
                     {{0, m}, {0, k}, {c.at(0), stride * size}, accumulates, 0, stream_distance});
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < stride; ++j) {
          const bool is_result = i < m && j < n;
          if (!is_result && !kernel_.takes_any_shape() && i + 1 < rows && j + 1 < stride) continue;
          double want = is_result && !accumulates ? 0 : kUntouched;
          for (int64_t x = 0; x < k && is_result; ++x) want += a[i * k + x] * b[j * k + x];
          if (c.get(i * stride + j) != want)
            FAIL() << "at " << i << ", " << j << ": " << c.get(i * stride + j) << " for " << want;
        }
      }
    }
  }

  const KernelDescriptor& kernel_;
  ALayout layout_;
  bool a_is_integers_;
  DType wide_;
  DType c_dtype_;
  Method method_;
  bool is_dequantised_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
};

class MicroKernel : public testing::TestWithParam<int> {};

TEST_P(MicroKernel, IsExactAtEveryEdge) {
  const KernelDescriptor& kernel = kernel_table()[GetParam()];
  int levels = 0;
  for (const auto& jit : TestJit::all()) {
    if (!kernel.runs_on(jit->target()) || (jit->is_emulated && !is_float(kernel.a))) continue;
    SCOPED_TRACE(concat(jit->level, " with ", jit->target().vector_bytes, "-byte vectors"));
    ++levels;
    KernelTrial(*jit, kernel, false, ALayout::RowMajor).run_every_edge();
    if (kernel.can_scale_groups)
      KernelTrial(*jit, kernel, true, ALayout::RowMajor).run_every_edge();
    if (!kernel.takes_any_shape()) continue;
    KernelTrial(*jit, kernel, false, ALayout::ColumnMajor).run_every_edge();
    KernelTrial(*jit, kernel, false, ALayout::Indexed).run_every_edge();
  }
  if (levels == 0) GTEST_SKIP() << "this processor lacks its instructions";
}

INSTANTIATE_TEST_SUITE_P(Table, MicroKernel,
                         testing::Range(0, static_cast<int>(kernel_table().size())),
                         [](const auto& row) {
                           return std::string(kernel_table()[row.param].name);
                         });

}  // namespace
}  // namespace tarry::cpu::gemm
