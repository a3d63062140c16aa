#include "cpu/ops/gemm/packed_matrix.h"

#include <bit>
#include <cstring>

#include "cpu/ops/gemm/staged_rows.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;

constexpr int64_t kHeaderBytes = kCacheLineBytes;
static_assert(sizeof(PanelFormat) <= kHeaderBytes);
constexpr int kLargestNibble = 15;
constexpr uint32_t kLowNibbles = 0x0f0f0f0f;
constexpr uint32_t kEveryByte = 0x01010101;
// A task packs this many columns, which are several cache lines of a row-major matrix.
constexpr int64_t kColumnsPerTask = 256;
// In vector instructions.
constexpr int64_t kElementsPerWork = 4;

// A B that the whole batch shares is packed once.
int64_t distinct_matrices(const Problem& problem) {
  const auto varies = [](const std::optional<Operand>& x) { return x && x->batch_stride != 0; };
  const bool is_shared =
      problem.b.batch_stride == 0 && !varies(problem.scales) && !varies(problem.zeros);
  return is_shared ? 1 : problem.batch;
}

int64_t matrix_bytes(const Problem& problem, const PanelFormat& format) {
  return ceil_div(problem.n(), format.width) * format.panel_bytes();
}

// Whether `holds` is true of every row of `source`, as `packer` converts it to T.
template <class T, class Predicate>
bool all_rows(const Packer& packer, const Operand& source, const std::byte* data, int64_t batch,
              const Predicate& holds) {
  constexpr int64_t kRows = 64;
  const int64_t stride = conflict_free_stride<T>(source.columns.size);
  Workspace workspace;
  T* const rows = workspace.take<T>(kRows * stride);
  for (int64_t index = 0; index < batch; ++index) {
    for (int64_t j = 0; j < source.rows.size; j += kRows) {
      const int64_t count = std::min(kRows, source.rows.size - j);
      packer.to_rows(source, source.of_batch(data, index), {j, count}, {0, source.columns.size},
                     reinterpret_cast<std::byte*>(rows), stride * int64_t{sizeof(T)});
      for (int64_t i = 0; i < count; ++i) {
        if (!holds(std::span<const T>(rows + i * stride, source.columns.size))) return false;
      }
    }
  }
  return true;
}

// torchao keeps four bits in a byte, and zero points even where all are zero.
PanelFormat smallest_format(const Plan& plan, const Problem& problem,
                            std::span<std::byte* const> weights) {
  PanelFormat format = plan.format(problem.n(), problem.k(), problem.groups());
  if (format.packing != Packing::I8) return format;
  const int64_t batch = distinct_matrices(problem);
  // With the sign bit flipped they keep their order, and every processor has vectors of those.
  uint8_t least = UINT8_MAX;
  uint8_t most = 0;
  const auto fits_nibbles = [&](std::span<const uint8_t> row) {
    uint8_t low = least;
    uint8_t high = most;
#pragma omp simd reduction(min : low) reduction(max : high)
    for (size_t k = 0; k < row.size(); ++k) {  // NOLINT(modernize-loop-convert)
      const auto x = static_cast<uint8_t>(row[k] ^ 0x80);
      low = x < low ? x : low;
      high = x > high ? x : high;
    }
    least = low;
    most = high;
    return most - least <= kLargestNibble;
  };
  if (all_rows<uint8_t>(plan.packer, problem.b, weights[0], batch, fits_nibbles)) {
    format.packing = Packing::U4;
    format.kr = plan.method(Packing::U4, 1).kernel().kr;
    format.offset -= least + INT8_MIN;
  }
  const auto is_all_zeros = [](std::span<const uint32_t> row) {
    return std::ranges::all_of(row, [](uint32_t bits) { return bits == 0; });
  };
  if (problem.zeros && !problem.zeros_are_added) {
    format.has_zeros =
        !all_rows<uint32_t>(plan.zero_packer, *problem.zeros, weights.back(), batch, is_all_zeros);
  }
  return format;
}

void pack_elements(const Plan& plan, const Operand& b, const std::byte* data, Range columns,
                   Range k, const PanelFormat& format, std::byte* to) {
  const int64_t group = b.columns.size / format.groups;
  const int64_t parts = group == format.group_k ? 1 : format.groups;
  const int64_t length = std::min(k.end(), b.columns.size) / parts - k.first;
  for (int64_t g = 0; g < parts; ++g) {
    plan.packer.to_panels(
        b, data, columns, {k.first + g * length, length},
        {to + format.elements_at(g * format.group_k), format.width, format.panel_bytes()});
  }
}

// What each byte of the I8 packing gains in `format`, in every byte of a lane and modulo 16.
uint32_t nibble_shift(const PanelFormat& format, DType dtype) {
  const int64_t shift = format.offset - (dtype == DType::U8 ? INT8_MIN : 0);
  return (static_cast<uint32_t>(shift) & kLargestNibble) * kEveryByte;
}

void pack_nibbles(const Plan& plan, const Operand& b, const std::byte* data, Range columns,
                  Range all, const PanelFormat& format, std::byte* to) {
  const PanelFormat bytes{.packing = Packing::I8,
                          .width = format.width,
                          .groups = format.groups,
                          .group_k = format.group_k};
  const uint32_t shift = nibble_shift(format, b.dtype);
  const int64_t width = format.width;
  const int64_t words = format.lane_row() / int64_t{sizeof(uint32_t)};
  Workspace workspace;
  auto* const wide = workspace.take<std::byte>(bytes.panel_bytes());
  std::memset(wide, 0, bytes.panel_bytes());
  for (int64_t j = 0; j < columns.count; j += width, to += format.panel_bytes()) {
    pack_elements(plan, b, data, {columns.first + j, std::min(width, columns.count - j)}, all,
                  bytes, wide);
    for (int64_t k = 0; k < format.k(); k += format.kr) {
      const auto* const from = reinterpret_cast<const uint32_t*>(wide + bytes.elements_at(k));
      auto* const row = reinterpret_cast<uint32_t*>(to + format.elements_at(k));
#pragma omp simd
      for (int64_t x = 0; x < words; ++x) {
        row[x] = (((from[x] & kLowNibbles) + shift) & kLowNibbles) |
                 (((from[words + x] & kLowNibbles) + shift) & kLowNibbles) << 4;
      }
    }
  }
}

// The column sums are the product of a row of ones, so the kernel that needs them can compute them.
void take_column_sums(const Plan& plan, const PanelFormat& format, int64_t k, int64_t panels,
                      std::byte* data) {
  const Method& method = plan.method(format.packing, 1);
  const TileScope scope(*method.kernels);
  Workspace workspace;
  StagedRows ones(method, format, 1, format.k(), workspace);
  const int64_t row = panels * format.parameter_row();
  auto* const sums = workspace.take<std::byte>(method.kernels->rows_run(1, true) * row);
  multiply_block(*method.kernels, ones.stage_ones(k), {data, &format, panels * format.width},
                 {{0, 1}, {0, format.k()}, {sums, row}});
  for (int64_t p = 0; p < panels; ++p) {
    std::memcpy(data + p * format.panel_bytes() + format.column_sums_at(),
                sums + p * format.parameter_row(), format.parameter_row());
  }
}

// The same without that kernel, which a compiled model may have for another processor than this.
void add_up_columns(const PanelFormat& format, int64_t k, int64_t panels, std::byte* data) {
  for (std::byte* panel = data; panel < data + panels * format.panel_bytes();
       panel += format.panel_bytes()) {
    auto* const sums = reinterpret_cast<int32_t*>(panel + format.column_sums_at());
    std::fill_n(sums, format.width, 0);
    for (int64_t i = 0; i < k; ++i) {
      const int64_t within = i % format.kr;
      const std::byte* lane = panel + format.elements_at(i - within);
      for (int64_t j = 0; j < format.width; ++j, lane += format.lane_bytes()) {
        sums[j] += format.packing == Packing::U4 ? format.nibble(lane, within)
                                                 : std::to_integer<int8_t>(lane[within]);
      }
    }
  }
}

// Calls `body(packed, plain)` with both places of each zero point of some columns, as bytes.
template <class Body>
void for_byte_zeros(const PanelFormat& format, const Operand& source, std::byte* plain,
                    Range columns, std::byte* panels, const Body& body) {
  for (int64_t j = 0; j < columns.count; ++j) {
    std::byte* const packed =
        panels + j / format.width * format.panel_bytes() + format.zeros_at() + j % format.width;
    std::byte* const row = source.at(plain, columns.first + j, 0);
    for (int64_t g = 0; g < format.groups; ++g)
      body(packed[g * format.width], row[g * source.columns.stride]);
  }
}

std::byte sign_flip(const PanelFormat& format) {
  return format.zeros_were_unsigned ? std::byte{0x80} : std::byte{0};
}

// The inverse of packing, for one of the weights.
struct Unpacker {
  enum Part : uint8_t { Elements, Scales, Zeros };

  void operator()(const runtime::BufferRef& buffer, std::byte* plain) const {
    const PackedMatrix matrix(buffer);
    const PanelFormat& format = matrix.format();
    if (part == Zeros && format.has_byte_zeros()) {
      for (int64_t index = 0; index < distinct_matrices(problem); ++index) {
        for_byte_zeros(format, source, source.of_batch(plain, index), {0, source.rows.size},
                       matrix.panels(problem, index),
                       [&](std::byte packed, std::byte& to) { to = packed ^ sign_flip(format); });
      }
      return;
    }
    const Transposer& transposer =
        part == Elements ? packer.lane_transposer() : *parameter_transposer;
    const int64_t row_bytes = part == Elements ? format.lane_row() : format.parameter_row();
    const int64_t rows = part == Elements ? format.k() / format.kr : format.groups;
    const int64_t start = part == Elements ? format.elements_at()
                          : part == Zeros  ? format.zeros_at()
                                           : 0;
    const int64_t column_bytes = rows * row_bytes / format.width;
    std::vector<uint32_t> columns(rows * row_bytes / sizeof(uint32_t));
    std::vector<std::byte> row(format.k() * sizeof(double));
    for (int64_t index = 0; index < distinct_matrices(problem); ++index) {
      const std::byte* panel = matrix.panels(problem, index) + start;
      for (int64_t j = 0; j < source.rows.size; ++j) {
        if (j % format.width == 0 && (part != Zeros || format.has_zeros)) {
          transposer.transpose({panel, row_bytes}, rows, format.width,
                               {reinterpret_cast<std::byte*>(columns.data()), column_bytes});
          panel += format.panel_bytes();
        }
        const size_t length = column_bytes / sizeof(uint32_t);
        const std::span packed(columns.data() + j % format.width * length, length);
        part == Elements ? decode_elements(format, packed, row.data())
                         : narrow_floats(packed, row.data());
        store_row(row.data(),
                  source.of_batch(plain, index) + source.rows.at(j) * size_of(source.dtype));
      }
    }
  }

  void decode_elements(const PanelFormat& format, std::span<const uint32_t> packed,
                       std::byte* row) const {
    const int64_t size = size_of(source.dtype);
    if (format.packing == Packing::U4) {
      const std::byte* lane = std::as_bytes(packed).data();
      for (int64_t k = 0; k < format.k(); k += format.kr, lane += format.lane_bytes()) {
        for (int64_t i = 0; i < format.kr; ++i)
          row[k + i] = static_cast<std::byte>(format.nibble(lane, i) - format.offset);
      }
    } else {
      std::memcpy(row, packed.data(), packed.size_bytes());
      for (size_t k = 0; k < packed.size_bytes() && format.offset != 0; ++k)
        row[k] ^= std::byte{0x80};
    }
    const int64_t group = source.columns.size / format.groups * size;
    for (int64_t g = 1; g < format.groups; ++g)
      std::memmove(row + g * group, row + g * format.group_k * size, group);
  }

  void narrow_floats(std::span<const uint32_t> packed, std::byte* row) const {
    const int64_t size = size_of(source.dtype);
    for (const uint32_t bits : packed) {
      const uint32_t narrow = source.dtype == DType::F32 ? bits
                              : source.dtype == DType::BF16
                                  ? bits >> 16
                                  : static_cast<int32_t>(std::bit_cast<float>(bits));
      std::memcpy(row, &narrow, size);
      row += size;
    }
  }

  void store_row(const std::byte* row, std::byte* to) const {
    const int64_t size = size_of(source.dtype);
    const Offsets& along = source.columns;
    for (int64_t k = 0, length = 0; k < along.size; k += length) {
      length = along.stretch(k, along.size);
      std::byte* const first = to + along.at(k) * size;
      if (along.stride == 1) std::memcpy(first, row + k * size, length * size);
      for (int64_t x = 0; x < length && along.stride != 1; ++x)
        std::memcpy(first + x * along.stride * size, row + (k + x) * size, size);
    }
  }

  Problem problem;
  Part part;
  Operand source;
  Packer packer;
  std::shared_ptr<const Transposer> parameter_transposer;
};

void pack_all_but_sums(const Plan& plan, const Problem& problem, const PanelFormat& format,
                       std::span<std::byte* const> weights, int64_t index, Range columns, Range k,
                       std::byte* to) {
  const int64_t panels = ceil_div(columns.count, format.width);
  const int64_t bytes = format.panel_bytes();
  if (k.end() > problem.k()) {
    std::memset(to, 0, panels * bytes);
  } else if (columns.count % format.width != 0) {
    std::memset(to + (panels - 1) * bytes, 0, bytes);
  }
  const auto pack_floats = [&](const Packer& packer, const Operand& source, const std::byte* data,
                               int64_t start) {
    packer.to_panels(source, source.of_batch(data, index), columns, {0, format.groups},
                     {to + start, format.width, bytes});
  };
  if (problem.scales) pack_floats(plan.scale_packer, *problem.scales, weights[1], 0);
  if (problem.zeros && format.has_byte_zeros()) {
    for_byte_zeros(format, *problem.zeros, problem.zeros->of_batch(weights.back(), index), columns,
                   to,
                   [&](std::byte& packed, std::byte from) { packed = from ^ sign_flip(format); });
  } else if (problem.zeros && format.has_zeros) {
    pack_floats(plan.zero_packer, *problem.zeros, weights.back(), format.zeros_at());
  }
  (format.packing == Packing::U4 ? pack_nibbles : pack_elements)(
      plan, problem.b, problem.b.of_batch(weights[0], index), columns, k, format, to);
}

}  // namespace

void pack_panels(const Plan& plan, const Problem& problem, const PanelFormat& format,
                 std::span<std::byte* const> weights, int64_t index, Range columns, Range k,
                 std::byte* to) {
  pack_all_but_sums(plan, problem, format, weights, index, columns, k, to);
  if (format.has_column_sums())
    take_column_sums(plan, format, problem.k(), ceil_div(columns.count, format.width), to);
}

PackedMatrix PackedMatrix::of(const Plan& plan, const Problem& problem,
                              std::span<std::byte* const> weights, Lifetime lifetime,
                              const Threads& threads) {
  const PanelFormat format = lifetime != Lifetime::OneRun
                                 ? smallest_format(plan, problem, weights)
                                 : plan.format(problem.n(), problem.k(), problem.groups());
  PackedMatrix matrix(runtime::allocate(bytes_for(problem, format)));
  // Whatever its gaps held would otherwise go into a compiled model's file.
  if (lifetime == Lifetime::Stored)
    std::fill_n(matrix.buffer_->data(), matrix.buffer_->size(), std::byte{0});
  static_assert(std::has_unique_object_representations_v<PanelFormat>);
  new (matrix.buffer_->data()) PanelFormat(format);
  const int64_t matrices = distinct_matrices(problem);
  const int64_t n = problem.n();
  const int64_t team = team_for(threads, matrices * n * problem.k() / kElementsPerWork);
  const int64_t parts =
      std::min(round_up(ceil_div(n, kColumnsPerTask), team), ceil_div(n, format.width));
  run_tasks(threads, team, matrices * parts, [&](int64_t task) {
    const int64_t j = part_start(n, format.width, task % parts, parts);
    const int64_t end = part_start(n, format.width, task % parts + 1, parts);
    std::byte* const to =
        matrix.panels(problem, task / parts) + j / format.width * format.panel_bytes();
    const bool is_stored = lifetime == Lifetime::Stored;
    (is_stored ? pack_all_but_sums : pack_panels)(plan, problem, format, weights, task / parts,
                                                  {j, end - j}, {0, format.k()}, to);
    if (is_stored && format.has_column_sums())
      add_up_columns(format, problem.k(), ceil_div(end - j, format.width), to);
  });
  return matrix;
}

int64_t PackedMatrix::bytes_for(const Problem& problem, const PanelFormat& format) {
  return kHeaderBytes + distinct_matrices(problem) * matrix_bytes(problem, format);
}

runtime::PackedWeights::Key PackedMatrix::key_for(const Plan& plan, const Problem& problem) {
  const PanelFormat format = plan.format(problem.n(), problem.k(), problem.groups());
  runtime::PackedWeights::Key key{static_cast<int64_t>(PackedKind::Panels),
                                  static_cast<int64_t>(format.packing),
                                  format.has_scales,
                                  format.a_is_integers,
                                  format.width,
                                  format.group_k,
                                  problem.zeros_are_added,
                                  distinct_matrices(problem)};
  const auto add = [&](const Operand& source) {
    key.insert(key.end(), {static_cast<int64_t>(source.dtype),
                           distinct_matrices(problem) > 1 ? source.batch_stride : 0});
    for (const Axes* axes : {&source.rows.axes(), &source.columns.axes()}) {
      key.insert(key.end(), {axes->offset, std::ssize(axes->shape)});
      key.insert(key.end(), axes->shape.begin(), axes->shape.end());
      key.insert(key.end(), axes->strides.begin(), axes->strides.end());
    }
  };
  add(problem.b);
  if (problem.scales) add(*problem.scales);
  if (problem.zeros) add(*problem.zeros);
  return key;
}

Weights::Unpacker PackedMatrix::unpacker_for(const Plan& plan, const Problem& problem, size_t i) {
  const Unpacker::Part part = i == 0                     ? Unpacker::Elements
                              : i == 1 && problem.scales ? Unpacker::Scales
                                                         : Unpacker::Zeros;
  const Operand& source = part == Unpacker::Elements ? problem.b
                          : part == Unpacker::Scales ? problem.scales.value()
                                                     : problem.zeros.value();
  const DType dtype = source.dtype;
  const bool is_exact = size_of(dtype) == 1 ||
                        (part == Unpacker::Elements ? dtype == plan.types.precision
                                                    : dtype == DType::F32 || dtype == DType::BF16);
  if (!is_exact) return {};
  return {Unpacker{problem, part, source, plan.packer, plan.transposer},
          distinct_matrices(problem) * source.rows.size * source.columns.size * size_of(dtype)};
}

const PanelFormat& PackedMatrix::format() const {
  return *std::launder(reinterpret_cast<const PanelFormat*>(buffer_->data()));
}

std::byte* PackedMatrix::panels(const Problem& problem, int64_t index) const {
  const int64_t matrix = distinct_matrices(problem) > 1 ? index : 0;
  return buffer_->data() + kHeaderBytes + start_ + matrix * matrix_bytes(problem, format());
}

PackedMatrix PackedMatrix::part(const Problem& problem, int64_t index) const {
  PackedMatrix part(buffer_);
  if (buffer_) part.start_ = panels(problem, index) - panels(problem, 0);
  return part;
}

}  // namespace tarry::cpu::gemm
