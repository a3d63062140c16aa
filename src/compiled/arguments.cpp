#include "compiled/arguments.h"

#include <algorithm>
#include <array>

namespace tarry::compiled {
namespace {

// A dynamic dimension, or a dynamic integer if `axis` is -1.
struct Place {
  const Parameter& parameter;
  int axis;

  const Dimension& dimension() const { return axis < 0 ? *parameter.value : parameter.shape[axis]; }
  std::string describe() const {
    return concat(axis < 0 ? "" : concat("dimension ", axis, " of "), "the input '", parameter.name,
                  '\'');
  }
};

std::vector<Place> dynamic_places(const Manifest& manifest) {
  std::vector<Place> places;
  for (const Parameter& parameter : manifest.parameters) {
    for (int axis = 0; axis < std::ssize(parameter.shape); ++axis) {
      if (parameter.shape[axis].is_dynamic()) places.push_back({parameter, axis});
    }
    if (parameter.value) places.push_back({parameter, -1});
  }
  return places;
}

// INT64_MAX stands for any size that is too large.
int64_t size_at(const Dimension& x, int64_t symbol) {
  return symbol >= kMaxArrayBytes / x.scale ? INT64_MAX : x.scale * symbol + x.offset;
}

template <class... Parts>
[[noreturn]] void refuse(const Place& place, int64_t given, const Parts&... expected) {
  throw Error(Error::Argument, "The size in ", place.describe(), " is ", given, ", but expected ",
              expected...);
}

void check_address(const TensorView& x, std::string_view kind, const std::string& name) {
  if (x.type.numel() == 0) return;
  if (x.data == nullptr) throw Error(Error::Argument, "The ", kind, " '", name, "' has no data");
  if (reinterpret_cast<uintptr_t>(x.data) % size_of(x.type.dtype) != 0)
    throw Error(Error::Argument, "The ", kind, " '", name, "' is not aligned to its elements");
}

}  // namespace

const char* numpy_name(ir::DType dtype) {
  constexpr std::array<const char*, 10> kNames{"bool",    "uint8",  "int8",    "int16",
                                               "int32",   "int64",  "float16", "bfloat16",
                                               "float32", "float64"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::pair<int64_t, int64_t> range_of(const Dimension& x, const Manifest& manifest) {
  if (x.symbol < 0)
    return x.is_dynamic() ? std::pair(int64_t{0}, INT64_MAX) : std::pair(x.offset, x.offset);
  const Symbol& symbol = manifest.symbols[x.symbol];
  return {std::max<int64_t>(size_at(x, symbol.least), 0), size_at(x, symbol.most)};
}

void check_output_count(const Manifest& manifest, size_t count) {
  if (count != manifest.results.size())
    throw Error(Error::Argument, "Expected ", manifest.results.size(), " outputs, but got ", count);
}

std::vector<int64_t> dynamic_dimensions(const Manifest& manifest,
                                        std::span<const TensorView> arguments) {
  if (arguments.size() != manifest.parameters.size()) {
    std::vector<std::string> names;
    for (const Parameter& parameter : manifest.parameters) names.push_back(parameter.name);
    throw Error(Error::Argument, "Expected ", names.size(), " inputs (", join(names, ", "),
                "), but got ", arguments.size());
  }
  std::vector<int64_t> dimensions;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& expected = manifest.parameters[i];
    const ir::Type& type = arguments[i].type;
    if (type.dtype != expected.dtype) {
      throw Error(Error::Argument, "The input '", expected.name, "' has dtype ",
                  numpy_name(type.dtype), ", but expected ", numpy_name(expected.dtype));
    }
    const auto suits = [](const Dimension& x, int64_t size) {
      return x.is_dynamic() || x.offset == size;
    };
    if (!std::ranges::equal(expected.shape, type.shape, suits)) {
      std::vector<std::string> sizes;
      for (const Dimension& x : expected.shape)
        sizes.push_back(x.is_dynamic() ? "any" : concat(x.offset));
      throw Error(Error::Argument, "The input '", expected.name, "' has shape [",
                  join(type.shape, ", "), "], but expected [", join(sizes, ", "), ']');
    }
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (expected.shape[axis].is_dynamic()) dimensions.push_back(type.shape[axis]);
    }
    if (!expected.value) continue;
    check_address(arguments[i], "input", expected.name);
    dimensions.push_back(*reinterpret_cast<const int64_t*>(arguments[i].data));
  }
  return dimensions;
}

std::vector<int64_t> solve_for_sizes(const Manifest& manifest, const Formulas& formulas,
                                     std::span<const int64_t> dimensions) {
  const std::vector<Place> places = dynamic_places(manifest);
  std::vector<int64_t> sizes(manifest.symbols.size());
  std::vector<const Place*> sources(sizes.size());
  std::vector<std::string> facts;
  for (size_t i = 0; i < places.size(); ++i) {
    const Dimension& x = places[i].dimension();
    const int64_t given = dimensions[i];
    if (given < 0 || given > kMaxArrayBytes) refuse(places[i], given, "one from 0 to 2^48");
    facts.push_back(concat(places[i].describe(), " is ", given));
    if (x.symbol < 0) continue;
    if (const Place* const source = sources[x.symbol]) {
      const int64_t wanted = size_at(x, sizes[x.symbol]);
      if (given != wanted) refuse(places[i], given, wanted, " to go with ", source->describe());
      continue;
    }
    if (const auto [least, most] = range_of(x, manifest); given < least || given > most)
      refuse(places[i], given, "at least ", least,
             most < INT64_MAX ? concat(" and at most ", most) : "");
    if ((given - x.offset) % x.scale != 0) refuse(places[i], given, x.scale, " * n + ", x.offset);
    sizes[x.symbol] = (given - x.offset) / x.scale;
    sources[x.symbol] = &places[i];
  }
  const std::vector<Value> values = formulas.at(sizes);
  for (size_t i = 0; i < places.size(); ++i) {
    const FormulaId formula = places[i].dimension().formula;
    if (formula >= 0 && integer_of(values[formula]) != dimensions[i])
      refuse(places[i], dimensions[i], integer_of(values[formula]).value_or(-1),
             " to go with the other sizes");
  }
  for (const Condition& condition : manifest.conditions) {
    if (integer_of(values[condition.formula]).value_or(0) == 0)
      throw Error(Error::Argument, "The model expected ", condition.text, ", but ",
                  join(facts, " and "));
  }
  return sizes;
}

void check_memory(const Manifest& manifest, std::span<const TensorView> arguments,
                  std::span<const TensorView> outputs) {
  struct Range {
    uintptr_t start;
    uintptr_t end;
    bool is_written;
    std::string_view kind;
    const std::string* name;
  };
  std::vector<Range> ranges;
  const auto add = [&](const TensorView& x, bool is_written, std::string_view kind,
                       const std::string& name) {
    check_address(x, kind, name);
    const auto start = reinterpret_cast<uintptr_t>(x.data);
    if (x.type.numel() > 0)
      ranges.push_back({start, start + x.type.bytes(), is_written, kind, &name});
  };
  for (size_t i = 0; i < arguments.size(); ++i)
    add(arguments[i], manifest.parameters[i].is_written, "input", manifest.parameters[i].name);
  for (size_t i = 0; i < outputs.size(); ++i)
    add(outputs[i], true, "output", manifest.results[i].name);
  std::ranges::sort(ranges, {}, &Range::start);
  for (auto a = ranges.begin(); a != ranges.end(); ++a) {
    for (auto b = a + 1; b != ranges.end() && b->start < a->end; ++b) {
      if (a->is_written || b->is_written) {
        throw Error(Error::Argument, "The ", a->kind, " '", *a->name, "' shares memory with the ",
                    b->kind, " '", *b->name, "', and the model writes one of them");
      }
    }
  }
}

}  // namespace tarry::compiled
