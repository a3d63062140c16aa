#include "cpu/fusion/kernel.h"

#include <algorithm>
#include <bit>
#include <map>
#include <memory_resource>
#include <tuple>

#include "cpu/fusion/loop_order.h"
#include "ir/choices.h"
#include "runtime/free_list.h"

namespace tarry::cpu {
namespace {

using ir::Prim;
using ir::ValueId;

// A wide kernel takes several vectors at a time. That suits a reduction down the columns of a
// matrix, where it reads several adjacent cache lines and keeps several sums in flight. It also
// suits erf and tanh, whose long chains of instructions would leave the core waiting. A nest of
// more than kShortKernel terms would run out of registers.
constexpr int kWideVectors = 4;
constexpr size_t kShortKernel = 24;
// Lanes are counted in 32-bit elements, whatever the dtypes.
constexpr int kLaneBytes = 4;

class KernelMaker {
 public:
  KernelMaker(const ir::Graph& graph, const Nest& nest, bool staged, const Target& target,
              std::optional<KernelOptions> options)
      : graph_(graph), nest_(nest), term_access_(nest.terms.size(), -1) {
    for (size_t t = 0; t < nest.terms.size(); ++t) {
      if (nest.terms[t].kind != Term::Compute)
        term_access_[t] = index_of(nest.space[nest.terms[t].access]);
    }
    for (const Store& store : nest.stores) {
      const Access& access = nest.space[store.access];
      store_access_.push_back(index_of(staged && store_access_.empty() ? densely(access) : access));
    }
    // As accesses, these keep the rows and the columns from merging into one loop.
    const int row = nest.block ? index_of(nest.space[(*nest.block)[0]]) : -1;
    const int column = nest.block ? index_of(nest.space[(*nest.block)[1]]) : -1;
    const int lanes = target.vector_bytes / kLaneBytes;
    order_ = order_loops(nest.space.axes(), accesses_, lanes, static_cast<int>(nest.terms.size()),
                         options.value_or(KernelOptions()).vectorised);
    shape_loops(lanes, options);
    launch_.runs_on_blocks = nest.block && order_.loops.size() == 2 &&
                             order_.loops[0].strides[row] == 1 &&
                             order_.loops[1].strides[column] == 1;

    kernel_.body.reserve(nest.terms.size());
    kernel_.patterns.reserve(accesses_.size());
    patterns_.reserve(accesses_.size());
    launch_.pointers.reserve(nest.terms.size());
    launch_.arguments.reserve(2 * nest.terms.size());
    by_term_.assign(nest.terms.size() * order_.unrolled.axis.extent, -1);
    for (size_t s = 0; s < nest.stores.size(); ++s) add_store(s, staged && s == 0);
    launch_.work = work_of(kernel_, launch_.extents, target);
  }

  std::pair<Kernel, Launch> result() && { return {std::move(kernel_), std::move(launch_)}; }

 private:
  int index_of(const Access& access) {
    const auto index = std::ranges::find(accesses_, access) - accesses_.begin();
    if (index == std::ssize(accesses_)) accesses_.push_back(access);
    return static_cast<int>(index);
  }

  // The access that visits the same axes, with no gaps.
  Access densely(const Access& access) const {
    Access dense{access.strides};
    int64_t unit = 1;
    for (size_t a = dense.strides.size(); a-- > 0;) {
      if (dense.strides[a] == 0) continue;
      dense.strides[a] = unit;
      unit *= nest_.space.axes()[a].extent;
    }
    return dense;
  }

  bool has_long_chain() const {
    return std::ranges::any_of(nest_.terms, [&](const Term& term) {
      const ir::Prim prim = graph_.producer(term.value).prim;
      return term.kind == Term::Compute && (prim == ir::Prim::Erf || prim == ir::Prim::Tanh) &&
             graph_.type(term.value).dtype == ir::DType::F32;
    });
  }

  void shape_loops(int lanes, std::optional<KernelOptions> options) {
    for (const Loop& loop : order_.loops) launch_.extents.push_back(loop.axis.extent);
    kernel_.row_axes = order_.rows;
    kernel_.axes = static_cast<int>(order_.loops.size());
    kernel_.vector_axis = order_.vector_loop;
    const int64_t extent = launch_.extents[order_.vector_loop];
    const bool lanes_are_rows = order_.vector_loop < order_.rows;
    kernel_.lanes = extent == 1 ? 1 : lanes;
    const bool can_be_wide = lanes_are_rows && (kernel_.axes > order_.rows || has_long_chain()) &&
                             order_.all_contiguous && nest_.terms.size() <= kShortKernel;
    const bool fills_two_wide_steps = ir::choose(extent >= int64_t{2} * kWideVectors * lanes);
    if (can_be_wide && (options ? options->wide && extent > 1 : fills_two_wide_steps))
      kernel_.lanes *= kWideVectors;
    // A compiled model looks again whether the row fits, at the sizes that it is given.
    kernel_.has_scratch = !lanes_are_rows && options.value_or(KernelOptions()).scratch &&
                          ir::choose(fits_scratch(kernel_, launch_.extents));
  }

  int add_argument(int64_t value) {
    launch_.arguments.push_back(value);
    return static_cast<int>(launch_.arguments.size()) - 1;
  }

  // Along the vectorised axis, strides of 1 and 2 have quicker loads than a gather. But a stride of
  // 2 that comes from a varying size would compile a kernel for that size alone.
  int stride_code(int64_t stride, int axis) {
    if (stride == 0) return kZeroStride;
    if (axis == kernel_.vector_axis && stride == 1) return kUnitStride;
    if (axis == kernel_.vector_axis && graph_.sizes != ir::Sizes::VaryingAndTiny &&
        ir::choose_if(stride == 2))
      return kDoubleStride;
    return add_argument(stride);
  }

  int pattern_of(int access) {
    ir::Dims strides;
    for (const Loop& loop : order_.loops) strides.push_back(loop.strides[access]);
    const auto known = std::ranges::find(patterns_, strides) - patterns_.begin();
    if (known == std::ssize(patterns_)) {
      patterns_.push_back(strides);
      Pattern& pattern = kernel_.patterns.emplace_back();
      for (int a = 0; a < kernel_.axes; ++a) pattern.push_back(stride_code(strides[a], a));
    }
    return static_cast<int>(known);
  }

  int64_t offset_of(int access, int64_t copy) const {
    return accesses_[access].offset + copy * order_.unrolled.strides[access];
  }

  int add_pointer(ValueId value, ir::DType dtype, int access, int64_t copy) {
    const int argument = add_argument(offset_of(access, copy) * size_of(dtype));
    launch_.pointers.push_back(
        {argument, value, graph_.scalar_of(accesses_[access].shift), size_of(dtype)});
    return argument;
  }

  void add_store(size_t index, bool staged) {
    const Store& store = nest_.stores[index];
    const int access = store_access_[index];
    const int64_t copies = order_.unrolled.strides[access] == 0 ? 1 : order_.unrolled.axis.extent;
    for (int64_t copy = 0; copy < copies; ++copy) {
      const int instruction = instruction_for(store.term, copy);
      const int pattern = pattern_of(access);
      const ValueId target = staged ? ir::kNoValue : store.value;
      kernel_.stores.push_back({instruction, pattern,
                                add_pointer(target, graph_.type(store.value).dtype, access, copy)});
    }
  }

  // A constant often comes from a shape, as a mean's divisor does. So it is passed as an argument,
  // and other shapes can share the kernel. Zero and one stay in the code, where LLVM folds them.
  void add_constant(Instruction& instruction, int64_t bits) {
    const double value =
        is_float(instruction.dtype) ? std::bit_cast<double>(bits) : static_cast<double>(bits);
    if (value == 0 || value == 1) {
      instruction.constant = bits;
      return;
    }
    instruction.prim = Prim::Scalar;
    const bool single = instruction.dtype == ir::DType::F32;
    instruction.argument =
        add_argument(single ? std::bit_cast<uint32_t>(static_cast<float>(value)) : bits);
  }

  // The instruction for a term in one copy of the unrolled body. Equal ones are made once.
  int instruction_for(int index, int64_t copy) {
    int& index_in_body = by_term_[copy * nest_.terms.size() + index];
    if (index_in_body >= 0) return index_in_body;
    const Term& term = nest_.terms[index];
    const ir::Node& node = graph_.producer(term.value);
    const int access = term_access_[index];
    Instruction instruction{term.kind};
    if (term.kind != Term::Position) instruction.dtype = graph_.type(term.value).dtype;
    for (int i = 0; i < 3 && term.operands[i] >= 0; ++i) {
      instruction.operands[i] = instruction_for(term.operands[i], copy);
    }
    Identity identity{term.kind, term.value, instruction.operands, -1, 0, 0, term.step, term.limit};
    if (access >= 0) {
      instruction.pattern = pattern_of(access);
      std::get<3>(identity) = instruction.pattern;
      std::get<4>(identity) = offset_of(access, copy);
      std::get<5>(identity) = accesses_[access].shift;
    }
    const auto [entry, added] = instructions_.try_emplace(identity, kernel_.body.size());
    index_in_body = entry->second;
    if (!added) return index_in_body;

    if (term.reads_memory()) {
      instruction.argument = add_pointer(term.value, instruction.dtype, access, copy);
      if (term.kind == Term::Gather)
        launch_.arguments.insert(launch_.arguments.end(), {term.step, term.limit});
    } else if (term.kind == Term::Position) {
      instruction.argument = add_argument(offset_of(access, copy));
    } else {
      instruction.prim = node.prim;
      if (node.prim == Prim::Constant) add_constant(instruction, node.attrs[0]);
      if (node.prim == Prim::Scalar) {
        instruction.argument = add_argument(0);
        launch_.scalars.push_back({instruction.argument, graph_.scalar_of(term.value)});
      }
    }
    kernel_.body.push_back(instruction);
    return index_in_body;
  }

  // What makes two instructions equal: kind, value, operands, pattern, offset, shift, step and
  // limit.
  using Identity =
      std::tuple<Term::Kind, ValueId, std::array<int, 3>, int, int64_t, ValueId, int64_t, int64_t>;

  const ir::Graph& graph_;
  const Nest& nest_;
  std::vector<Access> accesses_;
  std::vector<int> term_access_;  // by term: an index into `accesses_`, or -1
  std::vector<int> store_access_;
  LoopOrder order_;
  std::vector<ir::Dims> patterns_;
  std::array<std::byte, 4096> inline_memory_;
  std::pmr::monotonic_buffer_resource memory_{inline_memory_.data(), inline_memory_.size()};
  std::pmr::map<Identity, int> instructions_{&memory_};
  std::vector<int> by_term_;  // by copy and then term: its instruction, or -1
  Kernel kernel_;
  Launch launch_;
};

}  // namespace

std::vector<int64_t> Kernel::key() const {
  std::vector<int64_t> key;
  key.reserve(7 + patterns.size() * axes + body.size() * 9 + stores.size() * 3);
  key = {row_axes, axes, vector_axis, lanes, has_scratch, std::ssize(patterns), std::ssize(body)};
  for (const Pattern& pattern : patterns) key.insert(key.end(), pattern.begin(), pattern.end());
  for (const Instruction& i : body) {
    key.insert(key.end(),
               {i.kind, static_cast<int64_t>(i.prim), static_cast<int64_t>(i.dtype), i.operands[0],
                i.operands[1], i.operands[2], i.pattern, i.argument, i.constant});
  }
  for (const Store& s : stores) key.insert(key.end(), {s.instruction, s.pattern, s.argument});
  return key;
}

bool fits_scratch(const Kernel& kernel, const ir::Dims& extents) {
  ir::Dims columns(extents.begin() + kernel.row_axes, extents.end());
  columns.back() = static_cast<int64_t>(runtime::round_up(columns.back(), kernel.lanes));
  return ir::product(columns) <= kScratchColumns;
}

int64_t work_of(const Kernel& kernel, const ir::Dims& extents, const Target& target) {
  int64_t cost = std::ssize(kernel.stores);
  for (const Instruction& instruction : kernel.body) cost += info(instruction.prim).cost;
  return ir::product(extents) / (target.vector_bytes / kLaneBytes) * cost;
}

std::pair<Kernel, Launch> make_kernel(const ir::Graph& graph, const Nest& nest, bool staged,
                                      const Target& target, std::optional<KernelOptions> options) {
  return KernelMaker(graph, nest, staged, target, options).result();
}

}  // namespace tarry::cpu
