#include "cpu/ops/gemm/tiles/row_reader.h"

#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {

Reg row_number(RoutineEmitter& e, const TileShape& shape, int r) {
  if (shape.a == Addressing::Contiguous || r == 0) return integer(r);
  const Reg last = e.op("sub", e.reread(offsetof(TileCall, rows), "i64"), integer(1));
  return e.intrinsic("smin", {integer(r), last});
}

RowReader::RowReader(RoutineEmitter& e, const TileShape& shape)
    : e_(e), addressing_(shape.a), position_(e.variable(integer(0))) {
  const Reg a = e.pointer(offsetof(TileCall, a));
  for (int r = 0; r < shape.rows; ++r) {
    const Reg row = row_number(e, shape, r);
    rows_.push_back(
        e.opaque(addressing_ == Addressing::Indexed
                     ? e.at(a, e.entry(e.pointer(offsetof(TileCall, row_offsets)), row))
                     : e.past(a, e.op("mul", row, e.number(offsetof(TileCall, a_row))))));
  }
}

void RowReader::rewind() {
  e_.set(position_, addressing_ == Addressing::Indexed ? e_.number(offsetof(TileCall, k_offsets))
                                                       : integer(0));
}

std::vector<Reg> RowReader::addresses(int lane) {
  const Reg position = e_.get(position_);
  const Reg index = addressing_ == Addressing::Indexed ? indexed(lane) : Reg();
  std::vector<Reg> all = rows_;
  for (Reg& row : all) {
    row = index ? e_.at(row, index)
                : e_.at(e_.past(row, position),
                        integer(addressing_ == Addressing::Contiguous ? lane : 0));
  }
  if (addressing_ == Addressing::Strided) move(e_.number(offsetof(TileCall, a_step)));
  return all;
}

void RowReader::finish_step(int lanes) {
  if (addressing_ == Addressing::Strided) return;
  move(integer(
      lanes * (addressing_ == Addressing::Indexed ? int64_t{sizeof(int64_t)} : size_of(e_.dtype))));
}

// With vectors narrower than a cache line, the next tile's rows go only as far as L2. Such tiles
// reread their own rows so often that they cannot afford to have them evicted from L1.
void RowReader::prefetch_next_tile() {
  if (addressing_ == Addressing::Indexed) {
    // The next tile's rows usually start just after this one's last.
    for (int lane = 0; lane < kUnrolledK; lane += 2)
      e_.prefetch(e_.past(e_.at(rows_.back(), indexed(lane)), kCacheLineBytes));
    return;
  }
  const Reg distance = e_.reread(offsetof(TileCall, next_a), "i64");
  e_.when(e_.compare("icmp ne", distance, integer(0)), [&] {
    const Reg ahead = e_.opaque(e_.op("add", e_.get(position_), distance));
    for (const Reg& row : rows_)
      e_.prefetch(e_.past(row, ahead), e_.target.vector_bytes < kCacheLineBytes ? 2 : 1);
  });
}

Reg RowReader::indexed(int lane) {
  return e_.entry(e_.cast("inttoptr", e_.get(position_), "ptr"), integer(lane));
}

void RowReader::move(const Reg& bytes) {
  e_.set(position_, e_.opaque(e_.op("add", e_.get(position_), bytes)));
}

}  // namespace tarry::cpu::gemm
