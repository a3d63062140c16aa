#include "aten/record/index_checks.h"

#include <algorithm>

#include "aten/device/device.h"
#include "aten/device/storage.h"

namespace tarry::aten {
namespace {

bool holds_indices(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt;
}

// Collects the ranges of one call, whose arguments go by their place in the schema.
class RangeCollector {
 public:
  explicit RangeCollector(const Arguments& arguments) : arguments_(arguments) {}

  const at::Tensor& tensor(int i) const { return arguments_.values[i].toTensor(); }
  // A tensor of rank 0 counts as having one element along any dimension.
  int64_t extent(int i, int64_t dim) const {
    return tensor(i).dim() == 0 ? 1 : tensor(i).size(dim);
  }

  void add(int argument, IndexRange range) { add_item(arguments_.first_item[argument], range); }
  void below(int argument, int64_t limit) { add(argument, {.lowest = 0, .limit = limit}); }
  // Negative indices count from the end.
  void around(int argument, int64_t limit) { add(argument, {.lowest = -limit, .limit = limit}); }

  // As in `x[i, :, mask, j]`, where a mask takes up as many dimensions as it has.
  void advanced_indices() {
    int item = arguments_.first_item[1];
    int64_t dim = 0;
    for (const c10::IValue& index : arguments_.values[1].toListRef()) {
      const bool is_given = arguments_.items[++item].kind == Item::Tensor;
      if (is_given && holds_indices(index.toTensor()))
        add_item(item, {.lowest = -extent(0, dim), .limit = extent(0, dim)});
      dim += is_given && !holds_indices(index.toTensor()) ? index.toTensor().dim() : 1;
    }
  }

  std::vector<IndexRange> all;

 private:
  void add_item(int item, IndexRange range) {
    if (arguments_.items[item].kind != Item::Tensor) return;
    range.operand = arguments_.items[item].index;
    const at::Tensor& operand = *arguments_.operands[range.operand];
    if (holds_indices(operand) && operand.numel() > 0) all.push_back(range);
  }

  const Arguments& arguments_;
};

// Where some indices lie. It does not keep their buffer from being freed or overwritten in place.
struct Elements {
  std::weak_ptr<runtime::Buffer> buffer;
  Meta meta;
  int64_t offset = 0;
};

std::optional<Elements> elements_of(const at::Tensor& tensor) {
  const runtime::BufferRef buffer = tracer().peek(lazy_storage(tensor));
  if (!buffer) return std::nullopt;
  return Elements{buffer, Meta::of(tensor), tensor.storage_offset()};
}

struct Copy {
  uint64_t to = 0;  // the storage's serial number
  Elements from;
};

thread_local Copy last_copy;

template <class Index>
bool any_outside(const IndexRange& range, const Index* data, const Meta& meta, size_t dim = 0) {
  const auto is_outside = [&](int64_t index) {
    return (index < range.lowest || index >= range.limit) && index != range.ignored;
  };
  if (dim == meta.sizes.size() || range.first_only) return is_outside(*data);
  // An expanded dimension has one element, however long it is.
  const int64_t stride = meta.strides[dim];
  const int64_t count = stride == 0 ? 1 : meta.sizes[dim];
  const bool is_innermost = dim + 1 == meta.sizes.size();
  for (int64_t i = 0; i < count; ++i) {
    if (is_innermost ? is_outside(data[i * stride])
                     : any_outside(range, data + i * stride, meta, dim + 1))
      return true;
  }
  return false;
}

}  // namespace

std::vector<IndexRange> index_ranges(const Arguments& arguments) {
  std::string_view name = arguments.op.name;
  name.remove_prefix(name.find("::") + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  const auto integer = [&](int i) { return arguments.values[i].toInt(); };
  RangeCollector ranges(arguments);
  if (is({"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add",
          "index_copy", "index_reduce"})) {
    ranges.below(2, ranges.extent(0, integer(1)));
  } else if (is({"index_fill"})) {
    ranges.around(2, ranges.extent(0, integer(1)));
  } else if (is({"take", "put"})) {
    ranges.around(1, ranges.tensor(0).numel());
  } else if (is({"index", "_index_put_impl"})) {
    ranges.advanced_indices();
  } else if (is({"nll_loss_forward", "nll_loss2d_forward"})) {
    const int64_t classes = ranges.extent(0, ranges.tensor(0).dim() == 1 ? 0 : 1);
    ranges.add(1, {.lowest = 0, .limit = classes, .ignored = integer(4)});
  } else if (is({"multi_margin_loss"})) {
    ranges.below(1, ranges.extent(0, -1));
  } else if (is({"multilabel_margin_loss_forward"})) {
    ranges.add(1, {.lowest = -1, .limit = ranges.extent(0, -1)});
  } else if (is({"_embedding_bag", "_embedding_bag_forward_only"})) {
    ranges.below(1, ranges.extent(0, 0));
    ranges.below(2, ranges.tensor(1).numel() + 1);
    ranges.add(2, {.lowest = 0, .limit = 1, .first_only = true});
  } else if (is({"max_unpool2d", "max_unpool3d"})) {
    ranges.below(1, ir::product(arguments.values[2].toIntVector()));
  }
  return std::move(ranges.all);
}

Screening screen(const IndexRange& range, const at::Tensor& indices) {
  std::optional<Elements> elements = elements_of(indices);
  if (!elements && last_copy.to == lazy_storage(indices).serial && !range.first_only &&
      indices.numel() == ir::product(last_copy.from.meta.sizes)) {
    elements = last_copy.from;
  }
  const runtime::BufferRef buffer = elements ? elements->buffer.lock() : nullptr;
  if (!buffer) return Screening::Unknown;
  const Meta& meta = elements->meta;
  const std::byte* first = buffer->data() + elements->offset * c10::elementSize(meta.dtype);
  const bool is_outside = meta.dtype == at::kLong
                              ? any_outside(range, reinterpret_cast<const int64_t*>(first), meta)
                              : any_outside(range, reinterpret_cast<const int32_t*>(first), meta);
  return is_outside ? Screening::OutOfRange : Screening::InRange;
}

void note_copy(const at::Tensor& to, const at::Tensor& from) {
  if (!holds_indices(to) || !holds_indices(from)) return;
  if (std::optional<Elements> elements = elements_of(from))
    last_copy = {lazy_storage(to).serial, std::move(*elements)};
}

}  // namespace tarry::aten
