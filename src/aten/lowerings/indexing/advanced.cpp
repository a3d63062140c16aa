// Reading and writing by indices on any dimensions, by a mask, or by row-major positions. Each goes
// through a view of the operand, and so costs only what it touches.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/index_meta_dispatch.h>

#include <algorithm>

#include "aten/device/host.h"
#include "aten/lowerings/indexing/indices.h"

namespace tarry::aten {
namespace {

// Advanced indexing, as one index into one dimension of a table, which is a view of the operand.
class Advanced {
 public:
  // `indices` go by dimension, and are checked. Elements for which `is_kept` is false get -1.
  Advanced(Call& call, std::vector<Expr> indices, const Expr& is_kept = {})
      : meta_(Meta::of(call.meta(0))), indices_(std::move(indices)) {
    indices_.resize(meta_.sizes.size());
    Dims shape;
    for (int64_t d = 0; d < std::ssize(indices_); ++d) {
      (indices_[d] ? indexed_ : others_).push_back(d);
      if (indices_[d]) shape = ir::broadcast_shapes(shape, indices_[d].shape());
    }
    require(!indexed_.empty());
    // As in NumPy, the indices' dimensions stay in place if they were adjacent, and lead otherwise.
    const bool are_adjacent = indexed_.back() - indexed_.front() + 1 == std::ssize(indexed_);
    place_ = are_adjacent ? indexed_.front() : 0;
    picked = ir::permuted(meta_.sizes, others_);
    picked.insert(picked.begin() + place_, shape.begin(), shape.end());
    std::ranges::stable_sort(indexed_, std::greater(), [&](int64_t d) { return meta_.strides[d]; });
    const ir::Strided merged =
        ir::coalesce({ir::permuted(meta_.sizes, indexed_), ir::permuted(meta_.strides, indexed_)});
    is_flat_ = merged.shape.size() > 1;
    const Expr kept = is_kept ? is_kept : call.constant(DType::Bool, 1);
    is_flat_ ? index_memory(call, kept) : index_merged_dimensions(call, kept);
  }

  // Values of the shape `picked`, as a scatter takes them.
  Expr as_updates(const Expr& values) const {
    Dims shape = table.shape();
    shape[dim] = index.numel();
    return values.expand(picked).reshape(shape);
  }

  // The operand, given the table's new value.
  Expr as_operand(const Expr& updated) const {
    if (is_flat_) return updated.reshape({updated.numel()});
    return updated.reshape(ir::permuted(meta_.sizes, order())).permute(ir::inverse(order()));
  }

  Dims picked;  // the shape of `x[indices]`
  Expr table;
  int64_t dim = 0;
  Expr index;

 private:
  Dims order() const {
    Dims order = others_;
    order.insert(order.begin() + place_, indexed_.begin(), indexed_.end());
    return order;
  }

  void index_merged_dimensions(Call& call, const Expr& kept) {
    for (int64_t d : indexed_)
      index = index ? index * static_cast<double>(meta_.sizes[d]) + indices_[d] : indices_[d];
    Dims shape = ir::permuted(meta_.sizes, others_);
    shape.insert(shape.begin() + place_, ir::product(ir::permuted(meta_.sizes, indexed_)));
    table = call.tensor(0).permute(order()).reshape(shape);
    dim = place_;
    index = where(kept, index, -1).along(dim, table.rank());
  }

  // The table is the operand's memory, in the longest rows that are picked whole.
  void index_memory(Call& call, const Expr& kept) {
    Dims outer = others_;
    int64_t row = 1;
    for (; std::ssize(outer) > place_ && meta_.strides[outer.back()] == row; outer.pop_back()) {
      const int64_t longer = row * meta_.sizes[outer.back()];
      const auto starts_rows = [&](int64_t d) {
        return meta_.sizes[d] == 1 || meta_.strides[d] % longer == 0;
      };
      if (!std::all_of(outer.begin(), outer.end() - 1, starts_rows) ||
          !std::ranges::all_of(indexed_, starts_rows))
        break;
      row = longer;
    }
    const auto in_rows = [&](const Expr& i, int64_t d) {
      const int64_t stride = meta_.strides[d] / row;
      return i * static_cast<double>(stride);
    };
    index = call.constant(DType::I64, 0);
    for (int64_t d : indexed_) index = index + in_rows(indices_[d], d);
    const int64_t index_rank = index.rank();
    const auto rank = static_cast<int>(index_rank + std::ssize(outer));
    const auto in_place = [&](const Expr& x) {
      Dims shape = x.shape();
      shape.resize(shape.size() + outer.size() - place_, 1);
      return x.reshape(shape);
    };
    index = in_place(index);
    for (int64_t i = 0; i < std::ssize(outer); ++i) {
      const Expr along = iota(call.builder(), meta_.sizes[outer[i]]);
      index = index + in_rows(along, outer[i]).along(i < place_ ? i : i + index_rank, rank);
    }
    index = where(in_place(kept), index, -1).along(0, 2);
    const Expr memory = call.memory(0);
    table = memory.reshape({memory.numel() / row, row});
  }

  Meta meta_;
  std::vector<Expr> indices_;
  Dims indexed_;  // from the largest stride to the smallest
  Dims others_;
  int64_t place_ = 0;  // of the indices' dimensions among the others
  bool is_flat_ = false;
};

// An undefined tensor stands for None.
std::vector<at::Tensor> index_metas(const Call& call) {
  std::vector<at::Tensor> metas;
  for (const c10::IValue& each : call.arguments().values[1].toListRef())
    metas.push_back(each.isTensor() ? each.toTensor() : at::Tensor());
  require(std::ssize(metas) <= call.meta(0).dim() && !call.is_scalar(0));
  return metas;
}

std::vector<Expr> checked_indices(Call& call) {
  const std::vector<at::Tensor> metas = index_metas(call);
  std::vector<Expr> indices = call.tensors(1);
  for (int64_t d = 0; d < std::ssize(indices); ++d) {
    require(indices[d] || !metas[d].defined());
    if (indices[d]) indices[d] = checked(indices[d], call.tensor(0).size(d), true);
  }
  return indices;
}

// Eager lays the result out after its operands.
Meta layout_of_picked(const Call& call) {
  const auto twin = [](const at::Tensor& x) {
    return at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kMeta));
  };
  const HostScope scope;
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& each : index_metas(call)) {
    require(!each.defined() || each.scalar_type() == at::kLong || each.scalar_type() == at::kInt);
    indices.push_back(each.defined() ? std::optional(twin(each)) : std::nullopt);
  }
  return Meta::of(at::meta::index(twin(call.meta(0)), indices));
}

void index(Call& call) {
  const Advanced a(call, checked_indices(call));
  const Expr picked = gather(a.table, a.dim, a.index).reshape(a.picked);
  const bool are_row_major = std::ranges::all_of(
      call.arguments().operands, [](const at::Tensor* x) { return x->is_contiguous(); });
  are_row_major ? call.result(picked) : call.result(picked, layout_of_picked(call));
}

std::vector<Expr> unravelled(Expr positions, const Dims& shape) {
  std::vector<Expr> indices(shape.size());
  for (size_t d = shape.size() - 1; d > 0; --d) {
    indices[d] = positions % static_cast<double>(shape[d]);
    positions = positions / static_cast<double>(shape[d]);
  }
  indices[0] = positions;
  return indices;
}

void put_at(Call& call, const Advanced& a, const Expr& values) {
  const Expr updates = a.as_updates(values);
  const Expr table = call[3].toBool()
                         ? scatter_add(a.table, a.dim, a.index, updates)
                         : scatter(a.table, a.dim, a.index, updates, ir::Combine::Replace);
  call.result(a.as_operand(table), Meta::of(call.meta(0)));
}

// The mask is the only index, and starts at dimension `first`.
void put_by_mask(Call& call, const Expr& mask, int64_t first) {
  const Expr x = call.tensor(0);
  const Expr values = call.tensor(2);
  const int64_t after = x.rank() - first - mask.rank();
  require(mask.rank() > 0 && after >= 0 && values.rank() <= first + 1 + after &&
          std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin() + first));
  if (values.numel() == 1 && !call[3].toBool()) {
    Dims shape = mask.shape();
    shape.resize(shape.size() + after, 1);
    return call.result(where(mask.reshape(shape), values.reshape({}), x));
  }
  Expr is_kept = mask.along(0, 1);
  Expr positions = iota(call.builder(), mask.numel());
  // Unless the values are the same for all, their number says how many are chosen.
  if (const int64_t count = values.rank() > after ? values.size(-after - 1) : 1; count > 1) {
    const Expr counts = apply(Prim::Cumsum, {is_kept.to(DType::I64)}, {positions.type()}, {0})[0];
    check_all(eq(counts.narrow(0, mask.numel() - 1, 1), static_cast<double>(count)));
    positions = scatter(positions.constant(0).expand({count}), 0, where(is_kept, counts - 1, -1),
                        positions, ir::Combine::Replace);
    is_kept = {};
  }
  std::vector<Expr> indices = unravelled(positions, mask.shape());
  indices.insert(indices.begin(), first, Expr());
  put_at(call, Advanced(call, indices, is_kept), values);
}

// The elements at some row-major positions.
Advanced at_positions(Call& call) {
  const Expr x = call.tensor(0);
  require(x.rank() > 0 && call.meta(1).scalar_type() == at::kLong);
  const Expr positions = checked(call.tensor(1), x.numel(), true);
  return {call, unravelled(positions.along(0, 1), x.shape())};
}

void take(Call& call) {
  const Expr x = call.tensor(0);
  const Expr given = call.tensor(1);
  if (call.meta(0).is_contiguous()) {
    require(given.dtype() == DType::I64);
    return call.result(gather(x.along(0, 1), 0, checked(given, x.numel(), true).along(0, 1))
                           .reshape(given.shape()));
  }
  const Advanced a = at_positions(call);
  call.result(gather(a.table, a.dim, a.index).reshape(given.shape()));
}

void put_at_positions(Call& call) {
  const Expr x = call.tensor(0);
  const Expr values = call.tensor(2).along(0, 1);
  require(values.dtype() == x.dtype() && values.numel() == call.meta(1).numel() &&
          call.meta(1).scalar_type() == at::kLong);
  if (!call.meta(0).is_contiguous()) return put_at(call, at_positions(call), values);
  const Expr index = checked(call.tensor(1), x.numel(), true).along(0, 1);
  const Expr all = call[3].toBool()
                       ? scatter_add(x.along(0, 1), 0, index, values)
                       : scatter(x.along(0, 1), 0, index, values, ir::Combine::Replace);
  call.result(all.reshape(x.shape()));
}

void index_put(Call& call) {
  require(call.meta(2).scalar_type() == call.meta(0).scalar_type());
  const std::vector<at::Tensor> metas = index_metas(call);
  const auto is_given = [](const at::Tensor& index) { return index.defined(); };
  const auto first = std::ranges::find_if(metas, is_given);
  if (std::ranges::count_if(metas, is_given) == 1 && first->scalar_type() == at::kBool) {
    require(first->numel() > 0);
    return put_by_mask(call, call.tensors(1)[first - metas.begin()], first - metas.begin());
  }
  if (std::ranges::none_of(
          metas, [](const at::Tensor& index) { return index.defined() && index.numel() == 0; }))
    return put_at(call, Advanced(call, checked_indices(call)), call.tensor(2));
  require(at::is_expandable_to(call.meta(2).sizes(), layout_of_picked(call).sizes));
  call.result(call.tensor(0));
}

}  // namespace

void add_advanced_indexing(Rules& rules) {
  rules.add("index.Tensor", index);
  rules.add("_index_put_impl_", index_put);
  rules.add("take", take);
  rules.add("put_", put_at_positions);
}

}  // namespace tarry::aten
