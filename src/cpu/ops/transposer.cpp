#include "cpu/ops/transposer.h"

#include <cstddef>
#include <cstring>

#include "cpu/codegen/emit.h"

namespace tarry::cpu {
namespace {

using TransposeCall = Transposer::TransposeCall;

// x86 shuffles elements cheaply only within blocks of this size, or as whole blocks.
constexpr int kShuffleBytes = 16;
// Fewer elements than fill this many vectors are quicker to move one by one.
constexpr int64_t kMinVectors = 2;

// One round of a perfect shuffle among `count` rows that are `unit` apart. Row i is interleaved
// with row i + count / 2, `unit` lanes at a time, to give rows 2i and 2i + 1.
std::vector<Reg> interleaved(RoutineEmitter& e, const std::vector<Reg>& square, int unit,
                             int count) {
  std::vector<Reg> result;
  for (int r = 0; r < e.lanes; ++r) {
    const int row = r / unit % count;
    const int first_source = r + (row / 2 - row) * unit;
    const int half_start = row % 2 * count / 2;  // odd rows take their sources' second halves
    std::vector<int> picks(e.lanes);
    for (int i = 0; i < e.lanes; ++i) {
      const int column = i / unit % count;
      const int source = column % 2;
      picks[i] = source * e.lanes + i + (half_start + column / 2 - column) * unit;
    }
    result.push_back(
        e.shuffle(square[first_source], square[first_source + count / 2 * unit], picks));
  }
  return result;
}

// log2(n) perfect shuffles transpose n rows. That is done to the elements within each block, and
// then to the blocks, so that every shuffle is one instruction.
std::vector<Reg> transposed(RoutineEmitter& e, std::vector<Reg> square) {
  const int block = kShuffleBytes / size_of(e.dtype);
  for (const auto& [unit, count] : {std::pair(1, block), std::pair(block, e.lanes / block)}) {
    for (int round = 1; round < count; round *= 2) square = interleaved(e, square, unit, count);
  }
  return square;
}

void emit_squares(RoutineEmitter& e, bool whole) {
  const Reg rows = e.number(offsetof(TransposeCall, rows));
  const Reg columns = e.number(offsetof(TransposeCall, columns));
  const Reg from_row = e.number(offsetof(TransposeCall, from_row));
  const Reg to_row = e.number(offsetof(TransposeCall, to_row));
  // Elements of 16 bits are shuffled in lanes of 32.
  const std::string_view stored = element_of(e.stored);
  const std::string_view shuffled = is_half(e.stored) ? "i32" : stored;
  const auto row_of = [&](const Reg& start, const Reg& i, const Reg& stride) {
    return e.advance(start, stored, e.op("mul", i, stride));
  };
  const auto square_at = [&](const Reg& i, const Reg& j) {
    const Reg from =
        e.advance(row_of(e.pointer(offsetof(TransposeCall, from)), i, from_row), stored, j);
    const Reg to = e.advance(row_of(e.pointer(offsetof(TransposeCall, to)), j, to_row), stored, i);
    const Reg rows_left = whole ? integer(e.lanes) : e.op("sub", rows, i);
    const Reg columns_left = whole ? integer(e.lanes) : e.op("sub", columns, j);
    const Reg loaded = whole ? Reg() : e.first_lanes(columns_left);
    std::vector<Reg> square = e.clamped(e.lanes, rows_left);
    for (Reg& row : square)
      row = e.cast("zext", e.load(row_of(from, row, from_row), stored, e.lanes, loaded), shuffled);
    square = transposed(e, std::move(square));
    const std::vector<Reg> targets = e.clamped(e.lanes, columns_left);
    // Rows past the edge are stored at the last real one's address. Going backwards, it comes last.
    e.with_mask(rows_left, [&](const Reg& mask) {
      for (int r = e.lanes; r-- > 0;)
        e.store(row_of(to, targets[r], to_row), e.cast("trunc", square[r], stored), mask);
    });
  };
  e.loop(integer(0), rows, e.lanes, [&](const Reg& i) {
    e.loop(integer(0), columns, e.lanes, [&](const Reg& j) { square_at(i, j); });
  });
}

}  // namespace

void Transposer::emit(RoutineEmitter& e) {
  element_bytes_ = size_of(e.stored);
  e.define("transpose", whole_, [&] { emit_squares(e, true); });
  e.define("transpose_edge", partial_, [&] { emit_squares(e, false); });
}

template <class T>
void Transposer::transpose(Matrix<const T> from, int64_t rows, int64_t columns,
                           Matrix<T> to) const {
  const auto squares = [&](int64_t i, int64_t height, int64_t j, int64_t length) {
    const TransposeCall call{from.at(i, j), from.row, to.at(j, i), to.row, height, length};
    (((height | length) & (lanes - 1)) == 0 ? whole_ : partial_)(&call);
  };
  if (from.column != 1 || rows * columns < kMinVectors * lanes) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i) *to.at(j, i) = *from.at(i, j);
    }
    return;
  }
  // At the edges a square overlaps the one before it, which is quicker than masking.
  const int64_t height = std::min(rows, lanes);
  for (int64_t i = 0; i < rows; i += lanes) {
    const int64_t top = std::min(i, rows - height);
    squares(top, height, 0, columns < lanes ? columns : columns & -lanes);
    if (columns > lanes && columns % lanes != 0) squares(top, height, columns - lanes, lanes);
  }
}

void Transposer::transpose(ByteMatrix<const std::byte> from, int64_t rows, int64_t columns,
                           ByteMatrix<std::byte> to) const {
  const auto as = [&]<class T>(T) {
    constexpr auto kSize = int64_t{sizeof(T)};
    transpose<T>({reinterpret_cast<const T*>(from.data), from.row / kSize, 1}, rows, columns,
                 {reinterpret_cast<T*>(to.data), to.row / kSize, 1});
  };
  element_bytes_ == sizeof(float) ? as(float{}) : as(double{});
}

// Goes in the target's order, and merges the dimensions that are adjacent in both layouts.
StridedCopy::StridedCopy(const ir::Dims& shape, const ir::Dims& from, const ir::Dims& to) {
  for (int64_t d : ir::memory_order(to)) {
    if (shape[d] == 1) continue;
    Dim dim{shape[d], from[d], to[d]};
    if (!outer_.empty() && outer_.back().from == dim.extent * dim.from &&
        outer_.back().to == dim.extent * dim.to) {
      dim.extent *= outer_.back().extent;
      outer_.pop_back();
    }
    outer_.push_back(dim);
  }
  if (outer_.empty()) return;
  written_ = outer_.back();
  outer_.pop_back();
  const auto contiguous = std::ranges::find(outer_, 1, &Dim::from);
  if (written_.from == 1 || written_.to != 1 || contiguous == outer_.end()) return;
  read_ = *contiguous;
  outer_.erase(contiguous);
}

template <class T>
void StridedCopy::run(const Transposer& transposer, const T* from, T* to, size_t dim) const {
  if (dim < outer_.size()) {
    for (int64_t i = 0; i < outer_[dim].extent; ++i)
      run(transposer, from + i * outer_[dim].from, to + i * outer_[dim].to, dim + 1);
  } else if (read_.extent > 1) {
    transposer.transpose<T>({from, written_.from, 1}, written_.extent, read_.extent,
                            {to, read_.to, 1});
  } else if (written_.from == 1 && written_.to == 1) {
    std::memcpy(to, from, written_.extent * sizeof(T));
  } else {
    for (int64_t i = 0; i < written_.extent; ++i) to[i * written_.to] = from[i * written_.from];
  }
}

template void Transposer::transpose(Matrix<const float>, int64_t, int64_t, Matrix<float>) const;
template void Transposer::transpose(Matrix<const double>, int64_t, int64_t, Matrix<double>) const;
template void StridedCopy::run(const Transposer&, const uint16_t*, uint16_t*, size_t) const;
template void StridedCopy::run(const Transposer&, const float*, float*, size_t) const;
template void StridedCopy::run(const Transposer&, const double*, double*, size_t) const;

}  // namespace tarry::cpu
