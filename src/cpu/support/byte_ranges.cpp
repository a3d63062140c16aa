#include "cpu/support/byte_ranges.h"

#include <algorithm>
#include <cstring>

#include "cpu/support/indices.h"

namespace tarry::cpu {

ByteRanges::ByteRanges(const ir::Strided& region, int size) : length_(size) {
  const ir::Dims order = ir::memory_order(region.strides);
  starts_ = ir::coalesce({ir::permuted(region.shape, order), ir::permuted(region.strides, order),
                          region.offset * size});
  if (!starts_.shape.empty() && starts_.strides.back() == 1) {
    length_ *= starts_.shape.back();
    starts_.shape.pop_back();
    starts_.strides.pop_back();
  }
  for (int64_t& stride : starts_.strides) stride *= size;
  count_ = ir::product(starts_.shape);
}

int64_t ByteRanges::start_of(int64_t range) const {
  int64_t start = starts_.offset;
  for (size_t d = starts_.shape.size(); d-- > 1; range /= starts_.shape[d])
    start += range % starts_.shape[d] * starts_.strides[d];
  return starts_.shape.empty() ? start : start + range * starts_.strides[0];
}

void ByteRanges::paste(const std::byte* from, std::byte* to) const {
  for_each_index<1>(starts_.shape, starts_.shape.size(), {&starts_.strides}, {starts_.offset},
                    [&](const auto& at) {
                      std::memcpy(to + at[0], from, length_);
                      from += length_;
                    });
}

void ByteRanges::save(std::byte* array, UndoLog& undo) const {
  for (int64_t i = 0; i < count_; ++i)
    undo.save({array + start_of(i), static_cast<size_t>(length_)});
}

void ByteRanges::copy_around(const std::byte* from, std::byte* to, int64_t start,
                             int64_t end) const {
  int64_t range = 0;  // a binary search finds the first that ends after `start`
  for (int64_t limit = count_; range < limit;) {
    const int64_t middle = (range + limit) / 2;
    if (start_of(middle) + length_ <= start) {
      range = middle + 1;
    } else {
      limit = middle;
    }
  }
  for (; start < end; ++range) {
    const int64_t next = range < count_ ? start_of(range) : end;
    if (start < next) std::memcpy(to + start, from + start, std::min(next, end) - start);
    start = next + length_;
  }
}

}  // namespace tarry::cpu
