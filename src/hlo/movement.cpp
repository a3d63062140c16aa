// Strided views, which XLA lacks, as its slices and reshapes; and gathers and scatters.
#include <algorithm>
#include <optional>
#include <unordered_set>
#include <utility>

#include "hlo/primitives.h"

namespace tarry::hlo {
namespace {

// A write that replaces less than one part in this many of what it spans is a scatter.
constexpr int64_t kSparse = 8;

// A region without its repeats, in the order of memory and in as few dimensions as it takes.
struct Core {
  explicit Core(const ir::Strided& region) : unrepeated(region.shape) {
    for (size_t d = 0; d < unrepeated.size(); ++d) {
      if (region.strides[d] == 0) unrepeated[d] = 1;
    }
    order = ir::memory_order(region.strides);
    order.erase_if([&](int64_t d) { return unrepeated[d] == 1; });
    sorted = ir::permuted(unrepeated, order);
    unmerged = {sorted, ir::permuted(region.strides, order), region.offset};
    layout = ir::coalesce(unmerged);
    // Numbered among the dimensions that are left.
    order = ir::inverse(ir::memory_order(order));
    for (int64_t& d : order) d = std::ssize(order) - 1 - d;
  }

  Array to_region(const Array& x) const {
    return x.reshape(sorted).permute(ir::inverse(order)).reshape(unrepeated);
  }
  Array from_region(const Array& x) const {
    return x.reshape(ir::permuted(sorted, ir::inverse(order))).permute(order).reshape(layout.shape);
  }

  Dims unrepeated;
  Dims order;
  Dims sorted;
  ir::Strided unmerged;
  ir::Strided layout;
};

// A region as a box within the whole array, once that is given a fitting shape.
struct Box {
  Dims whole;
  Dims starts;
  Dims sizes;
};

std::optional<Box> box_with(ir::Strided steps, int64_t total) {
  if (steps.shape.empty() || steps.strides.back() != 1) {
    steps.shape.push_back(1);
    steps.strides.push_back(1);
  }
  Box box{{}, {}, steps.shape};
  for (size_t d = 0; d < steps.shape.size(); total = steps.strides[d++]) {
    if (steps.strides[d] == 0 || total % steps.strides[d] != 0) return std::nullopt;
    box.whole.push_back(total / steps.strides[d]);
    box.starts.push_back(steps.offset % total / steps.strides[d]);
    if (box.starts[d] + box.sizes[d] > box.whole[d]) return std::nullopt;
  }
  return box;
}

// It keeps apart as many of the dimensions of `x` and of the region as it can, since XLA cannot
// shard two that have been merged.
std::optional<Box> find_box(const Core& core, const Array& x) {
  ir::Strided steps = core.unmerged;
  for (const int64_t stride : ir::row_major_strides(x.dims())) {
    const auto at =
        std::ranges::lower_bound(steps.strides, stride, std::greater()) - steps.strides.begin();
    if (at < std::ssize(steps.strides) && steps.strides[at] * steps.shape[at] > stride) continue;
    if (at < std::ssize(steps.strides) && steps.strides[at] == stride) continue;
    steps.strides.insert(steps.strides.begin() + at, stride);
    steps.shape.insert(steps.shape.begin() + at, 1);
  }
  for (const ir::Strided* candidate : {&std::as_const(steps), &core.unmerged, &core.layout}) {
    if (std::optional<Box> box = box_with(*candidate, x.numel())) return box;
  }
  return std::nullopt;
}

int64_t span_from(const ir::Strided& layout, size_t dim) {
  const auto first = static_cast<ptrdiff_t>(dim);
  return ir::Strided{{layout.shape.begin() + first, layout.shape.end()},
                     {layout.strides.begin() + first, layout.strides.end()}}
      .span();
}

Array start_of(const Array& x, const ir::Strided& layout, const Array& shift) {
  Array offset = x.writer().integer(Element::S64, layout.offset);
  if (!shift) return offset;
  return layout.offset == 0 ? shift : shift + offset;
}

Array window(const Array& flat, const ir::Strided& layout, const Array& shift) {
  if (!shift) return flat.narrow(0, layout.offset, layout.span());
  return flat.writer().add(Op::DynamicSlice, {flat.element(), {layout.span()}},
                           {flat, start_of(flat, layout, shift)});
}

// Peels one dimension at a time off the window: pad it to whole strides, fold it, and trim it.
Array pick(Array x, const ir::Strided& layout) {
  Dims dims;
  for (size_t d = 0; d < layout.shape.size(); ++d) {
    x = x.lengthen(x.rank() - 1, layout.shape[d] * layout.strides[d]);
    dims.push_back(layout.shape[d]);
    Dims folded = dims;
    folded.push_back(layout.strides[d]);
    x = x.reshape(folded).narrow(std::ssize(dims), 0, span_from(layout, d + 1));
  }
  return x;
}

// The inverse, with zeros in the gaps.
Array spread(Array x, const ir::Strided& layout) {
  Dims dims = layout.shape;
  dims.push_back(1);
  x = x.reshape(dims);
  for (size_t d = layout.shape.size(); d-- > 0;) {
    x = x.lengthen(x.rank() - 1, layout.strides[d]);
    dims.pop_back();
    dims.back() *= layout.strides[d];
    x = x.reshape(dims).narrow(std::ssize(dims) - 1, 0, span_from(layout, d));
  }
  return x;
}

// The position of each element of the first `rank` dimensions, as index vectors.
Array positions(const Array& start, const ir::Strided& layout, size_t rank) {
  Shape shape{Element::S64, layout.shape};
  shape.dims.resize(rank);
  shape.dims.push_back(1);
  Array total = start.expand(shape.dims);
  for (size_t d = 0; d < rank; ++d) {
    total = total + start.writer().iota(shape, static_cast<int64_t>(d)) *
                        start.writer().integer(Element::S64, layout.strides[d]);
  }
  return total;
}

// XLA's partitioner scatters the padding of uneven shards along with the updates, or aborts on it.
// So a scatter's indices, and its updates along the same dimensions, must have even shards.
Array evenly_sharded(const Array& indices) {
  return indices.evenly_sharded(ir::all_dims(indices.rank()));
}

int replacing(const Array& like) {
  return like.writer().body("replace", {like.element(), like.element()},
                            [](const Arrays& x) { return Arrays{x[1]}; });
}

// Whether a loop that XLA fuses to compute `update` could read `x`.
bool may_read(const Array& update, Array x) {
  constexpr size_t kMaxVisited = 2048;
  Writer& w = x.writer();
  while (w.producer(x).op == Op::Reshape) x = Array{w, w.producer(x).operands[0]};
  std::unordered_set<const Instruction*> seen;
  for (Arrays open{update}; !open.empty();) {
    const Instruction& next = w.producer(open.back());
    open.pop_back();
    if (&next == &w.producer(x) || seen.size() > kMaxVisited) return true;
    if (next.op == Op::Dot || !seen.insert(&next).second) continue;
    for (const auto operand : next.operands) open.push_back(Array{w, operand});
  }
  return false;
}

// XLA's CPU compiler updates in place even while it reads other places of the same array, so an
// update that `overlaps` goes into a blank one first.
Array update_slice(const Array& x, const Array& update, const Arrays& starts,
                   bool overlaps = false) {
  if (overlaps) {
    Writer& w = x.writer();
    const Array blank = w.integer(Element::Pred, 0).expand(x.dims());
    return where(update_slice(blank, w.integer(Element::Pred, 1).expand(update.dims()), starts),
                 update_slice(blank.to(x.element()), update, starts), x);
  }
  Arrays operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return x.writer().add(Op::DynamicUpdate, x.shape(), operands);
}

Array write_core(const Array& x, const Array& update, const Core& core, const Array& shift) {
  Writer& w = x.writer();
  const ir::Strided& layout = core.layout;
  const Array flat = x.reshape({x.numel()});
  const Array start = start_of(flat, layout, shift);
  const bool overlaps = may_read(update, flat);
  if (const auto box = shift ? std::nullopt : find_box(core, x)) {
    Arrays starts;
    for (int64_t each : box->starts) starts.push_back(w.integer(Element::S64, each));
    return update_slice(flat.reshape(box->whole), update.reshape(box->sizes), starts, overlaps);
  }
  if (layout.is_contiguous())
    return update_slice(flat, update.reshape({update.numel()}), {start}, overlaps);
  if (update.numel() * kSparse < layout.span()) {
    const bool has_runs = layout.strides.back() == 1;
    const int64_t last = update.rank() - 1;
    const int rank = static_cast<int>(has_runs ? last : last + 1);
    const Array index = evenly_sharded(positions(start, layout, rank));
    return w.add(
        Op::Scatter, flat.shape(), {flat, index, update.evenly_sharded(ir::all_dims(rank))},
        {has_runs ? Dims{last} : Dims{}, has_runs ? Dims{} : Dims{0}, {0}}, {}, replacing(flat));
  }
  const Array replaced = spread(w.integer(Element::Pred, 1).expand(layout.shape), layout);
  return update_slice(flat, where(replaced, spread(update, layout), window(flat, layout, shift)),
                      {start}, overlaps);
}

// Indexing along `dim`, in XLA's terms. A dimension along which the index varies is a batch, and is
// indexed by its own position. The others are taken whole.
struct Indexing {
  Indexing(const Dims& table, int64_t dim, const Array& index, bool needs_even_shards = false) {
    Dims batch;
    for (int d = 0; d < index.rank(); ++d) {
      const bool varies = d == dim || index.size(d) > 1;
      (varies ? collapsed : whole).push_back(d);
      sizes.push_back(varies ? 1 : table[d]);
      if (varies) batch.push_back(index.size(d));
    }
    batch.push_back(1);
    Array given = index.reshape(batch);
    if (needs_even_shards) given = evenly_sharded(given);
    Arrays parts;
    for (int64_t i = 0; i < std::ssize(collapsed); ++i) {
      if (collapsed[i] != dim && table[collapsed[i]] == 1) continue;
      mapped.push_back(collapsed[i]);
      parts.push_back(collapsed[i] == dim ? given : index.writer().iota({Element::S64, batch}, i));
    }
    vectors = concatenate(parts, std::ssize(collapsed));
  }

  Dims whole;
  Dims collapsed;
  Dims mapped;
  Dims sizes;
  Array vectors;
};

// Of equal indices along `dim`, all but the last become -1, which a scatter skips. A GPU would
// write their rows at the same time, and leave a mixture of them.
Array only_the_last(const Array& index, int64_t dim, int64_t extent) {
  const Array turns = index.writer().iota({index_element(index.size(dim)), index.dims()}, dim);
  Dims table = index.dims();
  table[dim] = extent;
  const Array last = scatter(turns.constant(0).expand(table), dim, index, turns, ir::Combine::Max);
  return where(eq(gather(last, dim, index, index.dims()), turns), index, -1);
}

}  // namespace

Array view(const Array& x, const ir::Strided& region, const Array& shift) {
  if (ir::product(region.shape) == 0) return x.constant(0).expand(region.shape);
  const Core core(region);
  const ir::Strided& layout = core.layout;
  const Array flat = x.reshape({x.numel()});
  Array picked;
  if (const auto box = shift ? std::nullopt : find_box(core, x)) {
    picked = x.reshape(box->whole).slice(box->starts, box->sizes);
  } else if (layout.is_injective()) {
    picked = pick(window(flat, layout, shift), layout);
  } else {
    const Array index = positions(start_of(x, layout, shift), layout, layout.shape.size());
    picked =
        x.writer().add(Op::Gather, {x.element(), layout.shape}, {flat, index}, {{}, {0}, {0}, {1}});
  }
  return core.to_region(picked).expand(region.shape);
}

Array write(const Array& x, const Array& update, const ir::Strided& region, const Array& shift) {
  const Core core(region);
  return write_core(x, core.from_region(update), core, shift).reshape(x.dims());
}

Array reinterpret(const Array& x, const Shape& result) {
  if (x.element() == Element::Pred) return reinterpret(x.to(Element::U8), result);
  if (result.element == Element::Pred)
    return reinterpret(x, {Element::U8, result.dims}).to(Element::Pred);
  const int64_t count = ir::product(result.dims);
  if (count == 0) return x.writer().integer(Element::U8, 0).to(result.element).expand(result.dims);
  if (count == x.numel()) return x.reshape(result.dims).bitcast(result);
  const Array cast =
      count > x.numel()
          ? x.reshape({x.numel()}).bitcast({result.element, {x.numel(), count / x.numel()}})
          : x.reshape({count, x.numel() / count}).bitcast({result.element, {count}});
  return cast.reshape(result.dims);
}

Array gather(const Array& x, int64_t dim, const Array& index, const Dims& result) {
  const Indexing by(x.dims(), dim, index);
  Dims picked = index.dims();
  for (int64_t d : by.whole) picked[d] = x.size(d);
  return x.writer()
      .add(Op::Gather, {x.element(), picked}, {x, by.vectors},
           {by.whole, by.collapsed, by.mapped, by.sizes})
      .expand(result);
}

Array scatter(const Array& x, int64_t dim, const Array& index, const Array& update,
              ir::Combine combine) {
  constexpr std::array kNames{"", "add", "multiply", "maximum", "minimum"};
  Dims dims = index.dims();
  dims[dim] = update.size(dim);
  const bool may_race =
      combine == ir::Combine::Replace && dims[dim] > 1 && x.writer().module().target.is_cuda;
  const Array all = index.expand(dims);
  const Indexing by(x.dims(), dim, may_race ? only_the_last(all, dim, x.size(dim)) : all, true);
  // XLA makes a scatter of one index a dynamic slice, which it merges with the one that cuts out a
  // shard. The merged one misses the clamping of an index that lies in another shard.
  const bool hides_source = x.writer().module().partitions > 1 && ir::product(dims) == 1;
  const int body = combine == ir::Combine::Replace
                       ? replacing(x)
                       : combining(kNames.at(static_cast<size_t>(combine)), x);
  return x.writer().add(Op::Scatter, x.shape(),
                        {hides_source ? x.apply(Op::Barrier, x.shape()) : x, by.vectors,
                         update.evenly_sharded(by.collapsed)},
                        {by.whole, by.collapsed, by.mapped}, {}, body);
}

}  // namespace tarry::hlo
