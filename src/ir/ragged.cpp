#include "ir/ragged.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "ir/expr.h"
#include "ir/library.h"

namespace tarry::ir {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

double real(int64_t x) { return static_cast<double>(x); }

// How many of the ascending `ends` each of `positions` has reached, which is the number of its
// group.
Expr group_of(const Expr& positions, const Expr& ends) {
  const Expr reached = ends.along(1, 2) <= positions.along(0, 2);
  return sum(reached.to(DType::I64), {1}).reshape(positions.shape());
}

Expr starts_of(const Expr& ends) {
  const Expr group = iota(ends.builder(), ends.numel());
  return where(eq(group, 0), 0, gather(ends, 0, group - 1));
}

Expr pick_rows(const Expr& x, const Expr& rows) { return gather(x, 0, rows.along(0, x.rank())); }

// The rows of a matrix in tiles of one size, each within one group. A group's last tile is padded.
class Tiles {
 public:
  Tiles(const Expr& ends, int64_t rows) : ends_(ends), starts_(starts_of(ends)), rows_(rows) {
    const int64_t groups = ends.numel();
    // With half of a mean group in a tile, padding adds at most a half to the arithmetic.
    size_ = static_cast<int64_t>(std::bit_floor(std::max<uint64_t>(rows / groups / 2, 1)));
    count_ = size_ == 1 ? rows : rows / size_ + groups;
    const Expr counts = (ends - starts_ + real(size_ - 1)) / real(size_);
    const Expr tile_ends = apply(Prim::Cumsum, {counts}, {counts.type()}, {0})[0];
    first_tiles_ = tile_ends - counts;
    groups_ = group_of(iota(ends.builder(), count_), tile_ends);
  }

  // Of each tile. A spare one is past the last group.
  const Expr& groups() const { return groups_; }

  // As (tile, row, column), with zeros for padding.
  Expr of(const Expr& x) const {
    const Expr tile = iota(x.builder(), count_);
    const Expr first =
        gather(starts_, 0, groups_) + (tile - gather(first_tiles_, 0, groups_)) * real(size_);
    const Expr row = first.along(0, 2) + iota(x.builder(), size_).along(1, 2);
    const Expr is_real = row < gather(ends_, 0, groups_).along(0, 2);
    const Expr rows = pick_rows(x, row).reshape({count_, size_, x.size(1)});
    return where(is_real.reshape({count_, size_, 1}), rows, 0);
  }

  // The inverse, with zeros for the rows of no group.
  Expr rows_of(const Expr& tiles) const {
    const Expr row = iota(tiles.builder(), rows_);
    const Expr group = group_of(row, ends_);
    const Expr place =
        gather(first_tiles_, 0, group) * real(size_) + row - gather(starts_, 0, group);
    const Expr rows = pick_rows(tiles.reshape({count_ * size_, tiles.size(2)}), place);
    return where((group < real(ends_.numel())).along(0, 2), rows, 0);
  }

 private:
  Expr ends_, starts_;
  Expr first_tiles_;  // by group
  Expr groups_;
  int64_t rows_;
  int64_t size_;
  int64_t count_;
};

Expr grouped_matmul(const Expr& a, const Expr& b, const Expr& ends) {
  if (b.rank() == 3) {
    const Tiles tiles(ends, a.size(0));
    return tiles.rows_of(matmul(tiles.of(a), pick_rows(b, tiles.groups())));
  }
  // Widened, so that the sums of a group's tiles are rounded once.
  const Tiles tiles(ends, a.size(1));
  const Expr parts =
      matmul(tiles.of(a.permute({1, 0})).permute({0, 2, 1}).widen(), tiles.of(b).widen());
  const Expr zeros = parts.constant(0).expand({ends.numel(), a.size(0), b.size(1)});
  return scatter(zeros, 0, tiles.groups().along(0, 3), parts, Combine::Add).to(a.dtype());
}

// `exists` is by batch and key, and `mask` is added to the scores.
Expr attend(const Expr& q, const Expr& k, const Expr& v, const Expr& exists, const Expr& mask,
            double scale) {
  const Expr by_key = exists.reshape({k.size(0), 1, k.size(2), 1});
  const Dims rows{q.size(0), q.size(2), q.size(1)};
  return apply(Prim::Attention, {q, where(by_key, k, 0), where(by_key, v, 0), mask},
               {{q.dtype(), {rows[0], rows[1], rows[2], q.size(3)}}, {math_type(q.dtype()), rows}},
               AttentionAttrs{.scale = scale}.pack())[0];
}

Expr dense_attention(const std::vector<Expr>& x, const AttentionAttrs& attrs) {
  const int64_t keys = x[1].size(2);
  const Expr exists = iota(x[0].builder(), keys).along(1, 2) < x[3].to(DType::I64).along(0, 2);
  const Expr given = x.size() > 4 ? x[4] : x[0].constant(0);
  const Expr mask = where(exists.reshape({x[0].size(0), 1, 1, keys}), given, kHidden);
  return attend(x[0], x[1], x[2], exists, mask, attrs.scale);
}

// The pages of all the sequences become one row of keys, and a mask keeps the sequences apart.
Expr paged_attention(const std::vector<Expr>& x, const AttentionAttrs& attrs) {
  Builder& builder = x[0].builder();
  const Expr table = x[5].to(DType::I64);
  const Expr ends = x[4].to(DType::I64);
  const int64_t room = table.size(1) * x[1].size(2);
  const int64_t keys = table.size(0) * room;
  const Expr lengths = minimum(x[3].to(DType::I64), real(room));
  const auto in_one_row = [&](const Expr& pages) {
    return pick_rows(pages, table)
        .permute({1, 0, 2, 3})
        .reshape({1, pages.size(1), keys, pages.size(3)});
  };
  const Expr key = iota(builder, keys).along(1, 2);
  const Expr key_sequence = key / real(room);
  const Expr key_position = key % real(room);
  const Expr query = iota(builder, x[0].size(2));
  const Expr sequence = group_of(query, ends);
  const Expr position = (query + gather(lengths - ends, 0, sequence)).along(0, 2);
  Expr sees = eq(key_sequence, sequence.along(0, 2)) & (key_position <= position);
  if (attrs.window > 0) sees = sees & (key_position > position - real(attrs.window));
  const Expr exists = key_position < gather(lengths.along(1, 2), 1, key_sequence);
  return attend(x[0], in_one_row(x[1]), in_one_row(x[2]), exists,
                where(sees, x[0].constant(0), kHidden), attrs.scale);
}

Expr mark_least(const Expr& keys, const Expr& weights, const Expr& limits) {
  const Expr order = apply(Prim::Sort, {keys}, {keys.type(), {DType::I64, keys.shape()}},
                           SortAttrs{.dim = 1}.pack())[1];
  const Expr running = apply(Prim::Cumsum, {gather(weights, 1, order)}, {weights.type()}, {1})[0];
  const Expr is_last = eq(iota(keys.builder(), keys.size(1)).along(1, 2), real(keys.size(1) - 1));
  const Expr marks = (running <= limits) & ~is_last;
  return scatter(marks, 1, order, marks, Combine::Replace);
}

}  // namespace

ValueId with_fixed_sizes(Builder& builder, const Node& node, const ValueIds& operands) {
  std::vector<Expr> x;
  for (ValueId operand : operands) x.emplace_back(builder, operand);
  if (node.prim == Prim::GroupedMatmul) return grouped_matmul(x[0], x[1], x[2].to(DType::I64)).id();
  if (node.prim == Prim::MarkLeast) return mark_least(x[0], x[1], x[2]).id();
  const auto attrs = AttentionAttrs::unpack(node.attrs);
  return (attrs.paged ? paged_attention(x, attrs) : dense_attention(x, attrs)).id();
}

}  // namespace tarry::ir
