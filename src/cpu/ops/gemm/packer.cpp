// Every copy is made of three generated loops: one that copies along the depth, one that
// interleaves a few depths into words, and a transposition of words.
#include "cpu/ops/gemm/packer.h"

#include <cstring>

#include "cpu/codegen/emit.h"

namespace tarry::cpu::gemm {
namespace {

using ir::DType;
using Call = ConversionKernels::Call;

// Work is done in bands of this many lines or rows of words. It is a whole square to transpose, and
// few enough streams for the hardware to prefetch.
constexpr int64_t kBand = 16;
// The most elements in a word.
constexpr int64_t kMostPerWord = 4;
// A depth with shorter stretches than this leaves most of a vector unused.
constexpr int64_t kShortStretch = 8;

class ConversionEmitter {
 public:
  ConversionEmitter(RoutineEmitter& e, DType to)
      : e_(e), to_(to), length_(e.number(offsetof(Call, length))) {}

  void copy() {
    const int lanes = e_.target.vector_bytes / std::max(size_of(e_.stored), size_of(to_));
    for_rows([&](const Reg& i, const Reg& to) {
      const Reg row = source_row(i);
      e_.loop(integer(0), e_.number(offsetof(Call, stretch_count)), 1, [&](const Reg& s) {
        const Reg from = past(row, e_.entry(e_.pointer(offsetof(Call, stretches)), s));
        const Reg start = e_.advance(to, element_of(to_), e_.op("mul", s, length_));
        e_.for_vectors(length_, lanes, [&](const Reg& j, const Reg& mask) {
          e_.store(e_.advance(start, element_of(to_), j), read(past(from, j), lanes, mask), mask);
        });
      });
    });
  }

  void interleave() {
    const int lanes = e_.target.vector_bytes / static_cast<int>(kWordBytes);
    const int64_t parts = kWordBytes / size_of(to_);
    for_rows([&](const Reg& i, const Reg& to) {
      std::vector<Reg> rows;
      for (int64_t p = 0; p < parts; ++p)
        rows.push_back(source_row(e_.op("add", e_.op("mul", i, integer(parts)), integer(p))));
      e_.for_vectors(length_, lanes, [&](const Reg& j, const Reg& mask) {
        Reg word = read(past(rows[0], j), lanes, mask);
        for (int64_t p = 1; p < parts; ++p) {
          const Reg part = e_.cast("zext", read(past(rows[p], j), lanes, mask), "i32");
          word = e_.op("or", e_.cast("zext", word, "i32"),
                       e_.op("shl", part, integer(32 / parts * p, "i32")));
        }
        e_.store(e_.advance(to, "i32", j), word, mask);
      });
    });
  }

 private:
  Reg past(const Reg& from, const Reg& count) {
    return e_.advance(from, element_of(e_.stored), count);
  }
  Reg source_row(const Reg& i) {
    return past(e_.pointer(offsetof(Call, from)), e_.entry(e_.pointer(offsetof(Call, rows)), i));
  }

  void for_rows(const std::function<void(const Reg& i, const Reg& to)>& body) {
    e_.loop(integer(0), e_.number(offsetof(Call, count)), 1, [&](const Reg& i) {
      const Reg bytes = e_.op("mul", i, e_.number(offsetof(Call, to_row)));
      body(i, e_.advance(e_.pointer(offsetof(Call, to)), "i8", bytes));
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

bool is_read_across_lines(const Source& source) {
  const int64_t enough = std::min(kShortStretch, source.lines.stretch_length());
  return source.lines.stride == 1 &&
         (source.depth.stride != 1 || source.depth.stretch_length() < enough);
}

template <int64_t kBytes>
void gather_line(const std::byte* from, const int64_t* offsets, int64_t count, std::byte* to) {
#pragma GCC unroll 4
  for (int64_t k = 0; k < count; ++k)
    std::memcpy(to + k * kBytes, from + offsets[k] * kBytes, kBytes);
}

}  // namespace

void ConversionKernels::emit(RoutineEmitter& e) {
  e.define(concat("gemm_copy_to_", name_of(to)), copy, [&] { ConversionEmitter(e, to).copy(); });
  e.define(concat("gemm_interleave_to_", name_of(to)), interleave,
           [&] { ConversionEmitter(e, to).interleave(); });
}

void Packer::transpose_words(const std::byte* from, int64_t from_row, int64_t rows, int64_t columns,
                             std::byte* to, int64_t to_row) const {
  transposer_->transpose<float>({reinterpret_cast<const float*>(from), from_row / kWordBytes, 1},
                                rows, columns,
                                {reinterpret_cast<float*>(to), to_row / kWordBytes, 1});
}

void Packer::copy(const Source& source, const std::byte* data, Range lines, Range depth,
                  std::byte* to, int64_t to_row) const {
  constexpr int64_t kListed = 4 * kBand;
  std::array<int64_t, kListed> rows;
  std::array<int64_t, kListed> stretches;
  for (int64_t k = depth.first; k < depth.end();) {
    std::byte* const start = to + (k - depth.first) * element_bytes();
    const int64_t length = source.depth.stretch(k, depth.end());
    int64_t count = 0;
    for (; count < kListed && source.depth.stretch(k, depth.end()) == length; k += length)
      stretches[count++] = source.depth.at(k);
    for (int64_t i = 0; i < lines.count; i += kListed) {
      const int64_t height = std::min(kListed, lines.count - i);
      source.lines.list(lines.first + i, height, rows.data());
      const Call call{data,   rows.data(),      height, length, start + i * to_row,
                      to_row, stretches.data(), count};
      kernels_->copy(&call);
    }
  }
}

void Packer::gather(const Source& source, const std::byte* data, Range lines, Range depth,
                    std::byte* to, int64_t to_row) const {
  const int64_t size = size_of(source.dtype);
  const auto gather_one = size == 1   ? gather_line<1>
                          : size == 2 ? gather_line<2>
                          : size == 4 ? gather_line<4>
                                      : gather_line<8>;
  Workspace workspace;
  auto* const offsets = workspace.take<int64_t>(depth.count);
  auto* const line = workspace.take<std::byte>(depth.count * size);
  source.depth.list(depth.first, depth.count, offsets);
  const int64_t start = 0;
  for (int64_t i = 0; i < lines.count; ++i) {
    gather_one(data + source.lines.at(lines.first + i) * size, offsets, depth.count, line);
    const Call call{line, &start, 1, depth.count, to + i * to_row, 0, &start, 1};
    kernels_->copy(&call);
  }
}

// A band of depths goes across all the panels, so that memory is read nearly in order.
void Packer::interleave(const Source& source, const std::byte* data, Range lines, Range depth,
                        Panels to) const {
  const int64_t per_word = kWordBytes / element_bytes();
  const int64_t row_bytes = to.width * kWordBytes;
  std::array<int64_t, kBand * kMostPerWord> rows;
  for (int64_t k = 0; k < depth.count; k += kBand * per_word) {
    const int64_t count = std::min(kBand * per_word, depth.count - k);
    const int64_t words = words_of(count);
    source.depth.list(depth.first + k, count, rows.data());
    std::fill(rows.begin() + count, rows.begin() + words * per_word, rows[0]);
    const int64_t spare_bytes = words * kWordBytes - count * element_bytes();
    for (int64_t j = 0, length = 0; j < lines.count; j += length) {
      length =
          std::min(source.lines.stretch(lines.first + j, lines.end()), to.width - j % to.width);
      std::byte* const start =
          to.data + j / to.width * to.stride + k / per_word * row_bytes + j % to.width * kWordBytes;
      const Call call{data + source.lines.at(lines.first + j) * size_of(source.dtype),
                      rows.data(),
                      words,
                      length,
                      start,
                      row_bytes};
      kernels_->interleave(&call);
      for (int64_t x = 1; x <= length && spare_bytes > 0; ++x)
        std::memset(start + (words - 1) * row_bytes + x * kWordBytes - spare_bytes, 0, spare_bytes);
    }
  }
}

void Packer::to_lines(const Source& source, const std::byte* data, Range lines, Range depth,
                      std::byte* to, int64_t to_row) const {
  if (!is_read_across_lines(source)) {
    if (source.depth.stride == 1) return copy(source, data, lines, depth, to, to_row);
    return gather(source, data, lines, depth, to, to_row);
  }
  const int64_t band = kBand * kWordBytes / element_bytes();
  const int64_t width = conflict_free_stride<float>(lines.count);
  Workspace workspace;
  auto* const words = workspace.take<std::byte>(kBand * width * kWordBytes);
  for (int64_t k = 0; k < depth.count; k += band) {
    const int64_t count = std::min(band, depth.count - k);
    interleave(source, data, lines, {depth.first + k, count}, {words, width, 0});
    transpose_words(words, width * kWordBytes, words_of(count), lines.count,
                    to + k * element_bytes(), to_row);
  }
}

void Packer::to_panels(const Source& source, const std::byte* data, Range lines, Range depth,
                       Panels to) const {
  if (is_read_across_lines(source)) return interleave(source, data, lines, depth, to);
  const int64_t size = element_bytes();
  const int64_t words = words_of(depth.count);
  const bool is_whole_words = depth.count * size % kWordBytes == 0;
  const bool needs_no_copy = source.dtype == kernels_->to && source.lines.is_regular() &&
                             source.depth.is_regular() && source.depth.stride == 1 &&
                             is_whole_words && source.lines.stride * size % kWordBytes == 0;
  const int64_t band = std::min(kBand, to.width);
  const int64_t stride = conflict_free_stride<float>(words) * kWordBytes;
  Workspace workspace;
  auto* const copied = workspace.take<std::byte>(needs_no_copy ? 0 : band * stride);
  for (int64_t j = 0; j < lines.count; j += band) {
    const Range part{lines.first + j, std::min(band, lines.count - j)};
    std::byte* const start = to.data + j / to.width * to.stride + j % to.width * kWordBytes;
    if (needs_no_copy) {
      transpose_words(data + (source.lines.at(part.first) + source.depth.at(depth.first)) * size,
                      source.lines.stride * size, part.count, words, start, to.width * kWordBytes);
      continue;
    }
    for (int64_t i = 0; i < part.count && !is_whole_words; ++i)
      std::memset(copied + i * stride + (words - 1) * kWordBytes, 0, kWordBytes);
    to_lines(source, data, part, depth, copied, stride);
    transpose_words(copied, stride, part.count, words, start, to.width * kWordBytes);
  }
}

}  // namespace tarry::cpu::gemm
