// Every copy is made of three generated loops: one that copies along K, one that interleaves a few
// values of K into lanes, and a transposition of lanes.
#include "cpu/ops/gemm/packer.h"

#include <cstring>

#include "cpu/codegen/emit.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;
using ConversionCall = ConversionKernels::ConversionCall;

// Work is done in bands of this many rows. That is a whole square to transpose, and few enough
// streams for the hardware to prefetch.
constexpr int64_t kBand = 16;
constexpr int64_t kMaxKr = 8;
// Stretches of K that are shorter than this leave most of a vector unused.
constexpr int64_t kShortStretch = 8;
// The hardware prefetches pieces of memory this long, and does so better if left alone.
constexpr int64_t kLongPieceBytes = 1024;

std::string_view integer_of(int64_t bytes) {
  return bytes == 8 ? "i64" : bytes == 4 ? "i32" : "i16";
}

class ConversionEmitter {
 public:
  ConversionEmitter(RoutineEmitter& e, DType to)
      : e_(e), to_(to), length_(e.number(offsetof(ConversionCall, length))) {}

  void copy() {
    const int lanes = e_.target.vector_bytes / std::max(size_of(e_.stored), size_of(to_));
    for_rows([&](const Reg& i, const Reg& to) {
      const Reg row = source_row(i);
      e_.loop(integer(0), e_.number(offsetof(ConversionCall, stretch_count)), 1, [&](const Reg& s) {
        const Reg from = past(row, e_.entry(e_.pointer(offsetof(ConversionCall, stretches)), s));
        const Reg start = e_.advance(to, element_of(to_), e_.op("mul", s, length_));
        e_.for_vectors(length_, lanes, [&](const Reg& j, const Reg& mask) {
          e_.store(e_.advance(start, element_of(to_), j), read(past(from, j), lanes, mask), mask);
        });
      });
    });
  }

  void interleave(int64_t kr) {
    const std::string_view lane = integer_of(kr * size_of(to_));
    const bool zips = kr > 1 && lane == "i64";
    const auto lanes = static_cast<int>(e_.target.vector_bytes / (zips ? 1 : kr) / size_of(to_));
    for_rows([&](const Reg& i, const Reg& to) {
      std::vector<Reg> rows;
      for (int64_t p = 0; p < kr; ++p)
        rows.push_back(source_row(e_.op("add", e_.op("mul", i, integer(kr)), integer(p))));
      e_.for_vectors(length_, lanes, [&](const Reg& j, const Reg& mask) {
        const auto part = [&](int64_t p) { return read(past(rows[p], j), lanes, mask); };
        const Reg joined = zips ? zipped(part, 0, kr) : shifted_together(part, kr, lane);
        e_.store(e_.advance(to, lane, j), joined, mask);
      });
    });
  }

 private:
  using Parts = std::function<Reg(int64_t)>;

  Reg shifted_together(const Parts& part, int64_t count, std::string_view lane) {
    Reg joined = part(0);
    for (int64_t p = 1; p < count; ++p) {
      const Reg next = e_.cast("zext", part(p), lane);
      joined = e_.op("or", e_.cast("zext", joined, lane),
                     e_.op("shl", next, integer(p * 8 * size_of(to_), lane)));
    }
    return joined;
  }

  // Arm's 64-bit lanes would take too many shifts, since a vector holds only two of them.
  Reg zipped(const Parts& part, int64_t first, int64_t count) {
    if (count == 1) return part(first);
    const Reg low = zipped(part, first, count / 2);
    const Reg both = e_.zip(low, zipped(part, first + count / 2, count / 2));
    return e_.reinterpret(both, integer_of(count * size_of(to_)), low.lanes);
  }

  Reg past(const Reg& from, const Reg& count) {
    return e_.advance(from, element_of(e_.stored), count);
  }
  Reg source_row(const Reg& i) {
    return past(e_.pointer(offsetof(ConversionCall, from)),
                e_.entry(e_.pointer(offsetof(ConversionCall, rows)), i));
  }

  void for_rows(const std::function<void(const Reg& i, const Reg& to)>& body) {
    e_.loop(integer(0), e_.number(offsetof(ConversionCall, count)), 1, [&](const Reg& i) {
      const Reg bytes = e_.op("mul", i, e_.number(offsetof(ConversionCall, to_row)));
      body(i, e_.advance(e_.pointer(offsetof(ConversionCall, to)), "i8", bytes));
    });
  }

  Reg read(const Reg& from, int lanes, const Reg& mask) {
    Reg x = e_.load(from, element_of(e_.stored), lanes, mask);
    if (e_.stored == to_) return x;
    if (ir::is_integer(to_)) return e_.op("xor", x, integer(-128, "i8"));
    if (e_.stored == DType::F32) return emit_sum_as(e_, to_, x, e_.target);
    return emit_pointwise(e_, ir::Prim::Convert, e_.stored, to_, {x}, e_.target);
  }

  RoutineEmitter& e_;
  DType to_;
  Reg length_;
};

// Whether memory is read more nearly in order across the rows than along K.
bool is_column_major(const Operand& source) {
  const int64_t enough = std::min(kShortStretch, source.rows.stretch_length());
  return source.rows.stride == 1 &&
         (source.columns.stride != 1 || source.columns.stretch_length() < enough);
}

// For a column-major source, of which each value of K is on cache lines of its own.
void prefetch_columns(const Operand& source, const std::byte* data, Range rows, Range k) {
  const int64_t bytes = rows.count * size_of(source.dtype);
  if (bytes >= kLongPieceBytes || !source.is_regular()) return;
  for (int64_t column = k.first; column < std::min(k.end(), source.columns.size); ++column) {
    const std::byte* const piece = source.at(data, rows.first, column);
    for (int64_t i = 0; i < bytes + kCacheLineBytes - 1; i += kCacheLineBytes)
      __builtin_prefetch(piece + i, 0, 2);
  }
}

template <int64_t kBytes>
void gather_row(const std::byte* from, const int64_t* offsets, int64_t count, std::byte* to) {
#pragma GCC unroll 4
  for (int64_t k = 0; k < count; ++k)
    std::memcpy(to + k * kBytes, from + offsets[k] * kBytes, kBytes);
}

}  // namespace

void ConversionKernels::emit(RoutineEmitter& e) {
  const std::string_view to = name_of(options.to);
  e.define(concat("gemm_copy_to_", to), copy, [&] { ConversionEmitter(e, options.to).copy(); });
  e.define(concat("gemm_interleave_to_", to), interleave,
           [&] { ConversionEmitter(e, options.to).interleave(options.kr); });
}

Packer::Packer(DType from, DType to, RoutineCache& cache, int64_t kr)
    : element_bytes_(size_of(to)),
      lane_bytes_(kr > 0 ? kr * element_bytes_ : std::max<int64_t>(element_bytes_, 4)),
      kernels_(cache.routines<ConversionKernels>(
          from,
          ConversionKernels::Options{to, static_cast<uint8_t>(lane_bytes_ / element_bytes_)})),
      transposer_(cache.routines<Transposer>(lane_bytes_ == 8 ? DType::F64 : DType::F32)) {}

void Packer::copy(const Operand& source, const std::byte* data, Range rows, Range k, std::byte* to,
                  int64_t to_row) const {
  constexpr int64_t kListed = 4 * kBand;
  std::array<int64_t, kListed> starts;
  std::array<int64_t, kListed> stretches;
  for (int64_t at = k.first; at < k.end();) {
    std::byte* const start = to + (at - k.first) * element_bytes_;
    const int64_t length = source.columns.stretch(at, k.end());
    int64_t count = 0;
    for (; count < kListed && source.columns.stretch(at, k.end()) == length; at += length)
      stretches[count++] = source.columns.at(at);
    for (int64_t i = 0; i < rows.count; i += kListed) {
      const int64_t height = std::min(kListed, rows.count - i);
      source.rows.list(rows.first + i, height, starts.data());
      const ConversionCall call{data,   starts.data(),    height, length, start + i * to_row,
                                to_row, stretches.data(), count};
      kernels_->copy(&call);
    }
  }
}

void Packer::gather(const Operand& source, const std::byte* data, Range rows, Range k,
                    std::byte* to, int64_t to_row) const {
  const int64_t size = size_of(source.dtype);
  const auto gather_one = size == 1   ? gather_row<1>
                          : size == 2 ? gather_row<2>
                          : size == 4 ? gather_row<4>
                                      : gather_row<8>;
  Workspace workspace;
  auto* const offsets = workspace.take<int64_t>(k.count);
  auto* const row = workspace.take<std::byte>(k.count * size);
  source.columns.list(k.first, k.count, offsets);
  const bool converts = source.dtype != kernels_->options.to;
  const int64_t start = 0;
  for (int64_t i = 0; i < rows.count; ++i) {
    gather_one(data + source.rows.at(rows.first + i) * size, offsets, k.count,
               converts ? row : to + i * to_row);
    const ConversionCall call{row, &start, 1, k.count, to + i * to_row, 0, &start, 1};
    if (converts) kernels_->copy(&call);
  }
}

// A band of K goes across all the panels, so that memory is read nearly in order.
void Packer::interleave(const Operand& source, const std::byte* data, Range rows, Range k,
                        Panels to) const {
  const int64_t kr = kernels_->options.kr;
  const int64_t row_bytes = to.width * lane_bytes_;
  // On some processors a masked store takes ten times as long as a call of memcpy.
  const bool is_plain_copy = kr == 1 && source.dtype == kernels_->options.to;
  std::array<int64_t, kBand * kMaxKr> starts;
  for (int64_t at = 0; at < k.count; at += kBand * kr) {
    const int64_t count = std::min(kBand * kr, k.count - at);
    const int64_t lanes = lanes_of(count);
    prefetch_columns(source, data, rows, {k.first + at + count, count});
    source.columns.list(k.first + at, count, starts.data());
    std::fill(starts.begin() + count, starts.begin() + lanes * kr, starts[0]);
    const int64_t spare_bytes = lanes * lane_bytes_ - count * element_bytes_;
    std::byte* panel = to.data + at / kr * row_bytes;
    for (int64_t j = 0, column = 0; j < rows.count;) {
      const int64_t length =
          std::min(source.rows.stretch(rows.first + j, rows.end()), to.width - column);
      const ConversionCall call{data + source.rows.at(rows.first + j) * size_of(source.dtype),
                                starts.data(),
                                lanes,
                                length,
                                panel + column * lane_bytes_,
                                row_bytes};
      if (is_plain_copy && (length & (transposer_->lanes - 1)) != 0) {
        for (int64_t i = 0; i < lanes; ++i)
          std::memcpy(call.to + i * row_bytes, call.from + starts[i] * lane_bytes_,
                      length * lane_bytes_);
      } else {
        kernels_->interleave(&call);
      }
      for (int64_t x = 1; x <= length && spare_bytes > 0; ++x)
        std::memset(call.to + (lanes - 1) * row_bytes + x * lane_bytes_ - spare_bytes, 0,
                    spare_bytes);
      j += length;
      column += length;
      if (column == to.width) {
        column = 0;
        panel += to.stride;
      }
    }
  }
}

void Packer::to_rows(const Operand& source, const std::byte* data, Range rows, Range k,
                     std::byte* to, int64_t to_row) const {
  if (!is_column_major(source)) {
    if (source.columns.stride == 1) return copy(source, data, rows, k, to, to_row);
    return gather(source, data, rows, k, to, to_row);
  }
  const int64_t band = kBand * kernels_->options.kr;
  const bool needs_no_copy = band == kBand && is_lanes(source);
  const int64_t stride = conflict_free_stride<std::byte>(rows.count * lane_bytes_);
  Workspace workspace;
  auto* const copied = workspace.take<std::byte>(needs_no_copy ? 0 : kBand * stride);
  for (int64_t at = 0; at < k.count; at += band) {
    const Range part{k.first + at, std::min(band, k.count - at)};
    ByteMatrix<const std::byte> lanes{copied, stride};
    if (needs_no_copy) {
      prefetch_columns(source, data, rows, {part.end(), band});
      lanes = {source.at(data, rows.first, part.first), source.columns.stride * lane_bytes_};
    } else {
      interleave(source, data, rows, part, {copied, stride / lane_bytes_, 0});
    }
    transposer_->transpose(lanes, lanes_of(part.count), rows.count,
                           {to + at * element_bytes_, to_row});
  }
}

void Packer::to_panels(const Operand& source, const std::byte* data, Range rows, Range k,
                       Panels to) const {
  if (is_column_major(source)) return interleave(source, data, rows, k, to);
  const int64_t lanes = lanes_of(k.count);
  const bool is_whole_lanes = lanes * lane_bytes_ == k.count * element_bytes_;
  const int64_t source_row = source.rows.stride * element_bytes_;
  const bool needs_no_copy = is_lanes(source) && source.columns.stride == 1 && is_whole_lanes &&
                             source_row % lane_bytes_ == 0;
  const int64_t stride = conflict_free_stride<std::byte>(lanes * lane_bytes_);
  Workspace workspace;
  auto* const copied = workspace.take<std::byte>(needs_no_copy ? 0 : kBand * stride);
  for (int64_t j = 0; j < rows.count;) {
    const Range part{rows.first + j, std::min({kBand, rows.count - j, to.width - j % to.width})};
    ByteMatrix<const std::byte> from{copied, stride};
    if (needs_no_copy) {
      from = {source.at(data, part.first, k.first), source_row};
    } else {
      for (int64_t i = 0; i < part.count && !is_whole_lanes; ++i)
        std::memset(copied + i * stride + (lanes - 1) * lane_bytes_, 0, lane_bytes_);
      to_rows(source, data, part, k, copied, stride);
    }
    transposer_->transpose(
        from, part.count, lanes,
        {to.data + j / to.width * to.stride + j % to.width * lane_bytes_, to.width * lane_bytes_});
    j += part.count;
  }
}

}  // namespace tarry::cpu::gemm
