#include "ir/type.h"

#include <array>
#include <limits>

#include "ir/text.h"

namespace tarry::ir {
namespace {

struct Row {
  std::string_view name;
  int size;
};

constexpr std::array<Row, 11> kRows{{{"pred", 1},
                                     {"u8", 1},
                                     {"s8", 1},
                                     {"s16", 2},
                                     {"s32", 4},
                                     {"s64", 8},
                                     {"f16", 2},
                                     {"bf16", 2},
                                     {"f32", 4},
                                     {"f64", 8},
                                     {"token", 0}}};

}  // namespace

int size_of(DType dtype) { return kRows[static_cast<int>(dtype)].size; }

std::string_view name_of(DType dtype) { return kRows[static_cast<int>(dtype)].name; }

int64_t highest(DType dtype) {
  if (dtype == DType::Bool) return 1;
  if (dtype == DType::U8) return 255;
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * size_of(dtype));
}

int64_t lowest(DType dtype) { return dtype <= DType::U8 ? 0 : -highest(dtype) - 1; }

std::string to_string(const Type& type) {
  return concat(name_of(type.dtype), '[', join(type.shape, ","), ']');
}

}  // namespace tarry::ir
