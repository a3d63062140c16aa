// The order of equal elements is whatever the standard library's algorithms leave. Eager calls the
// same ones for the same sizes, so that its indices are ours too.
#include "cpu/ops/routines.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::DType;

// The library has a radix sort for long rows of integers, and calling it costs them little.
constexpr int64_t kLongestWholeRow = 4096;
// A heap selects from a row that is this many times the elements that are wanted.
constexpr int64_t kLeastForHeap = 64;
constexpr int64_t kScannedAtOnce = 64;
constexpr double kWorkPerElement = 8;

// NaN is the greatest.
template <class T, bool kDescending>
struct Before {
  bool operator()(T a, T b) const {
    if (kDescending) std::swap(a, b);
    // NOLINTNEXTLINE(misc-redundant-expression)
    return (a < b) | ((a == a) & (b != b));
  }
};

template <class T>
struct Element {
  T value;
  int64_t index;
};

// Leaves out the elements that a heap of the first `count` would reject as it came to them.
template <class T, class Order>
Element<T>* list_candidates(std::span<const T> row, int64_t count, Order before, Element<T>* end) {
  std::priority_queue<T, std::vector<T>, Order> best(row.begin(), row.begin() + count);
  for (int64_t i = 0; i < count; ++i) *end++ = {row[i], i};
  for (int64_t start = count; start < std::ssize(row); start += kScannedAtOnce) {
    const int64_t stop = std::min(start + kScannedAtOnce, std::ssize(row));
    const T last = best.top();
    int has_better = 0;
#pragma omp simd reduction(| : has_better)
    for (int64_t i = start; i < stop; ++i) has_better |= int{before(row[i], last)};
    for (int64_t i = start; i < stop && has_better != 0; ++i) {
      if (!before(row[i], best.top())) continue;
      best.pop();
      best.push(row[i]);
      *end++ = {row[i], i};
    }
  }
  return end;
}

// Puts the first `count` of the row at the start of `elements`, which has room for all of it.
template <class T, class Order>
void sort_row(std::span<const T> row, int64_t count, const ir::SortAttrs& attrs,
              Element<T>* elements) {
  const auto before = [](const Element<T>& a, const Element<T>& b) {
    return Order()(a.value, b.value);
  };
  if (attrs.partial && count * kLeastForHeap <= std::ssize(row)) {
    return std::partial_sort(elements, elements + count,
                             list_candidates(row, count, Order(), elements), before);
  }
  Element<T>* const end = elements + row.size();
  for (int64_t i = 0; i < std::ssize(row); ++i) elements[i] = {row[i], i};
  if (attrs.partial) {
    std::nth_element(elements, elements + count - 1, end, before);
    if (attrs.ordered) std::sort(elements, elements + count - 1, before);
  } else if (attrs.ordered) {
    std::stable_sort(elements, end, before);
  } else {
    std::sort(elements, end, before);
  }
}

template <class T>
Routine routine_for(const ir::SortAttrs& attrs, int64_t rows, int64_t length, int64_t count,
                    const Threads& threads) {
  const auto sort = attrs.descending ? sort_row<T, Before<T, true>> : sort_row<T, Before<T, false>>;
  const double work = kWorkPerElement * static_cast<double>(length);
  const auto run = [=, threads = &threads](const Routine::Frame& frame) {
    const auto* const x = reinterpret_cast<const T*>(frame.operands[0]);
    run_ranges(*threads, rows, work, [&](int64_t start, int64_t end) {
      Workspace workspace;
      auto* const elements = workspace.take<Element<T>>(length);
      for (int64_t row = start; row < end; ++row) {
        sort({x + row * length, static_cast<size_t>(length)}, count, attrs, elements);
        for (int64_t i = 0; i < count; ++i) {
          reinterpret_cast<T*>(frame.results[0])[row * count + i] = elements[i].value;
          reinterpret_cast<int64_t*>(frame.results[1])[row * count + i] = elements[i].index;
        }
      }
    });
  };
  return {.run = run,
          .scratch_bytes =
              std::min<int64_t>(rows, threads.count()) * length * int64_t{sizeof(Element<T>)},
          .work = rows * static_cast<int64_t>(work)};
}

}  // namespace

bool has_own_sort(const ir::Node& node, const std::vector<ArrayType>& operands) {
  if (node.prim != ir::Prim::Sort) return false;
  const ArrayType& x = operands[0];
  const auto attrs = ir::SortAttrs::unpack(node.attrs);
  return (x.dtype == DType::F32 || x.dtype == DType::F64 || x.dtype == DType::I64) &&
         attrs.dim + 1 == std::ssize(x.shape) && ir::Strided{x.shape, x.strides}.is_contiguous();
}

bool is_long_sort(const ir::Node& node, const ArrayType& x) {
  return !ir::SortAttrs::unpack(node.attrs).partial && x.shape.back() > kLongestWholeRow;
}

Routine prepare_sort(const ir::Node& node, const ArrayType& x, const ir::Type& values,
                     const Threads& threads) {
  const auto prepare = x.dtype == DType::F32   ? routine_for<float>
                       : x.dtype == DType::F64 ? routine_for<double>
                                               : routine_for<int64_t>;
  return prepare(ir::SortAttrs::unpack(node.attrs), ir::product(x.shape) / x.shape.back(),
                 x.shape.back(), values.shape.back(), threads);
}

}  // namespace tarry::cpu
