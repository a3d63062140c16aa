// StableHLO as MLIR text. Operations with regions or many attributes use MLIR's generic form.
#include <algorithm>
#include <cmath>
#include <span>

#include "hlo/literals.h"
#include "hlo/meshes.h"
#include "ir/strided.h"
#include "ir/text.h"

namespace tarry::hlo {
namespace {

constexpr std::array kElements{"i1",   "ui8",  "i8",           "i16",         "i32",
                               "i64",  "f16",  "bf16",         "f32",         "f64",
                               "ui32", "ui64", "complex<f32>", "complex<f64>"};
constexpr std::array kPrecisions{"DEFAULT", "HIGH", "HIGHEST"};

std::string type(const Shape& shape) {
  std::string text = "tensor<";
  for (int64_t dim : shape.dims) append(text, dim, 'x');
  return concat(text, kElements.at(static_cast<size_t>(shape.element)), '>');
}

std::string list(const Dims& dims) { return concat('[', join(dims, ", "), ']'); }

std::string array(const Dims& dims) {
  return concat("array<i64", dims.empty() ? "" : ": ", join(dims, ", "), '>');
}

std::string padding(const Dims& low, const Dims& high) {
  std::vector<std::string> pairs;
  for (size_t d = 0; d < low.size(); ++d) pairs.push_back(list({low[d], high[d]}));
  return concat("padding = dense<[", join(pairs, ", "), "]> : tensor<", low.size(), "x2xi64>");
}

std::string layouts(std::span<const Dims> orders) {
  std::vector<std::string> all;
  for (const Dims& order : orders)
    all.push_back(concat("dense<", list(order), "> : tensor<", order.size(), "xindex>"));
  return concat('[', join(all, ", "), ']');
}

std::string literal(const Instruction& constant) {
  const Element element = constant.results[0].element;
  const int64_t bits = constant.lists[0][0];
  if (element == Element::Pred) return bits != 0 ? "true" : "false";
  if (!is_float(element)) return std::to_string(bits);
  const double value = std::bit_cast<double>(bits);
  if (std::isfinite(value)) {
    std::string digits = digits_of(constant);
    if (digits.find('.') == std::string::npos) digits.insert(digits.find('e'), ".0");
    return digits;
  }
  std::array<char, 20> text{};
  const uint64_t pattern =
      element == Element::F32 ? std::bit_cast<uint32_t>(static_cast<float>(value)) : bits;
  return concat("0x",
                std::string(text.data(), std::to_chars(text.begin(), text.end(), pattern, 16).ptr));
}

// From bf01_oi01->bf01 to [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1].
std::string convolution_labels(std::string_view labels) {
  std::string text = "[";
  for (const char c : labels) {
    if (c == '_' || c == '-') {
      text += c == '_' ? "]x[" : "]->[";
    } else if (c != '>') {
      append(text, text.back() == '[' ? "" : ", ", c);
    }
  }
  return text + ']';
}

class Printer {
 public:
  // Prints the main computation if `body` is -1.
  Printer(const Module& module, int body, const std::vector<Location>& locations, Meshes& meshes)
      : module_(module),
        computation_(body < 0 ? module.main : module.bodies[body]),
        locations_(locations),
        meshes_(meshes),
        is_main_(body < 0),
        prefix_(is_main_ ? "%" : concat("%s", body, '_')) {}

  std::string parameters() const {
    std::vector<std::string> all;
    for (const Instruction& i : computation_.instructions) {
      if (i.op != Op::Parameter) break;
      const int result = is_main_ ? module_.aliased_result[all.size()] : -1;
      all.push_back(concat(name({static_cast<int>(all.size())}), ": ", type(i.results[0]),
                           attributes(i.sharding, result)));
    }
    return join(all, ", ");
  }

  std::string result_types() const {
    std::vector<std::string> all;
    for (Ref ref : computation_.results)
      all.push_back(type(computation_.shape(ref)) +
                    attributes(module_.result_shardings.at(all.size())));
    return join(all, ", ");
  }

  std::string body() const {
    const std::string_view indent = is_main_ ? "    " : "      ";
    std::string text;
    for (int n = 0; n < std::ssize(computation_.instructions); ++n) {
      const Instruction& i = computation_.instructions[n];
      if (i.op == Op::Parameter) continue;
      text += indent;
      if (i.results.size() == 1) append(text, name({n}), " = ");
      if (i.results.size() > 1) append(text, prefix_, n, ':', i.results.size(), " = ");
      append(text, operation(i), location(i), '\n');
    }
    append(text, indent, is_main_ ? "return" : "stablehlo.return");
    const std::vector<Ref>& results = computation_.results;
    if (!results.empty()) append(text, ' ', names(results), " : ", types(results));
    return text + '\n';
  }

 private:
  std::string types(const std::vector<Ref>& refs) const {
    std::vector<std::string> all;
    for (Ref ref : refs) all.push_back(type(computation_.shape(ref)));
    return join(all, ", ");
  }

  std::string attributes(const ir::Sharding* sharding, int aliased_result = -1) const {
    std::vector<std::string> all;
    if (sharding != nullptr)
      all.push_back("sdy.sharding = #sdy.sharding" + meshes_.attribute(*sharding));
    if (aliased_result >= 0)
      all.push_back(concat("tf.aliasing_output = ", aliased_result, " : i32"));
    return all.empty() ? "" : concat(" {", join(all, ", "), '}');
  }

  std::string_view precision(const Instruction& i) const {
    const Element operands = computation_.shape(i.operands[0]).element;
    return kPrecisions.at(static_cast<size_t>(precision_of(module_, i.op, operands)));
  }

  std::string region(int body) const {
    const Printer inner(module_, body, locations_, meshes_);
    return concat("{\n    ^bb0(", inner.parameters(), "):\n", inner.body(), "    }");
  }

  std::string name(Ref ref) const {
    const Instruction& i = computation_.instructions[ref.instruction];
    if (is_main_ && i.op == Op::Parameter) return concat("%arg", ref.instruction);
    if (i.results.size() == 1) return concat(prefix_, ref.instruction);
    return concat(prefix_, ref.instruction, '#', ref.result);
  }

  std::string names(const std::vector<Ref>& refs) const {
    std::vector<std::string> all;
    for (Ref ref : refs) all.push_back(name(ref));
    return join(all, ", ");
  }

  std::string location(const Instruction& i) const {
    if (i.origin < 0 || i.origin >= std::ssize(locations_)) return {};
    const Location& where = locations_[i.origin];
    return concat(" loc(", quoted(where.op, 16), '(', quoted(where.file, 16), ':',
                  std::max(where.line, 0), ":0))");
  }

  std::string signature(const Instruction& i) const {
    std::vector<std::string> results;
    for (const Shape& result : i.results) results.push_back(type(result));
    return concat(" : (", types(i.operands), ") -> ",
                  results.size() == 1 ? results[0] : concat('(', join(results, ", "), ')'));
  }

  std::string pretty(std::string_view op, const Instruction& i, std::string_view rest = {}) const {
    return concat("stablehlo.", op, ' ', names(i.operands), rest, signature(i));
  }

  std::string generic(std::string_view op, const Instruction& i,
                      std::string_view attributes) const {
    std::string text = concat("\"stablehlo.", op, "\"(", names(i.operands), ')');
    if (i.op == Op::While)
      return concat(text, " (", region(i.body + 1), ", ", region(i.body), ')', signature(i));
    if (i.body >= 0) append(text, " (", region(i.body), ')');
    return concat(text, " {", attributes, '}', signature(i));
  }

  std::string slice(const Instruction& i) const {
    std::vector<std::string> ranges;
    for (size_t d = 0; d < i.lists[0].size(); ++d)
      ranges.push_back(concat(i.lists[0][d], ':', i.lists[1][d]));
    return pretty("slice", i, concat(" [", join(ranges, ", "), ']'));
  }

  std::string collective(std::string_view op, const Instruction& i, std::string_view rest) const {
    const int64_t size = i.lists[1][0];
    return generic(op, i,
                   concat("replica_groups = dense<[", replica_groups(i, '[', ']'), "]> : tensor<",
                          std::ssize(i.lists[0]) / size, 'x', size, "xi64>", rest));
  }

  std::string custom_call(const Instruction& i) const {
    std::vector<std::string> all;
    if (i.lists[0][0] != 0) all.emplace_back("has_side_effect = true");
    if (!i.backend_config.empty())
      all.push_back("backend_config = " + quoted(i.backend_config, 16));
    if (i.lists.size() > 1) {
      std::vector<Dims> row_major;
      for (Ref operand : i.operands) {
        const auto rank = static_cast<int>(computation_.shape(operand).dims.size());
        std::ranges::reverse(row_major.emplace_back(ir::all_dims(rank)));
      }
      all.push_back(concat("api_version = 2 : i32, operand_layouts = ", layouts(row_major),
                           ", result_layouts = ", layouts(std::span(i.lists).subspan(1))));
    }
    return concat("stablehlo.custom_call @", quoted(i.word, 16), '(', names(i.operands), ')',
                  all.empty() ? "" : concat(" {", join(all, ", "), '}'), signature(i));
  }

  std::string operation(const Instruction& i) const {
    const std::vector<Dims>& l = i.lists;
    const auto index_vector_dim = [&] { return computation_.shape(i.operands[1]).dims.size() - 1; };
    const auto plain = [&] { return concat(" : ", type(i.results[0])); };
    switch (i.op) {
      case Op::Constant: return concat("stablehlo.constant dense<", literal(i), '>', plain());
      case Op::Elementwise:
        if (computation_.shape(i.operands[0]) != i.results[0]) return pretty(i.word, i);
        if (i.word == "select") return pretty(i.word, i);
        return concat("stablehlo.", i.word, ' ', names(i.operands), plain());
      case Op::Compare: {
        // Unless it is told, StableHLO's constant folder compares integers as unsigned.
        const Element element = computation_.shape(i.operands[0]).element;
        const bool is_signed = element >= Element::S8 && element <= Element::S64;
        return pretty(concat("compare ", i.word, ','), i, is_signed ? ", SIGNED" : "");
      }
      case Op::Barrier:
        return concat("stablehlo.optimization_barrier ", names(i.operands), " : ",
                      types(i.operands));
      case Op::Constraint:
        return concat("sdy.sharding_constraint ", names(i.operands), ' ',
                      meshes_.attribute(*i.sharding), plain());
      case Op::Unsharded:
        return concat("sdy.sharding_constraint ", names(i.operands), ' ',
                      Meshes::open_attribute(i.results[0].dims.size(), l[0]), plain());
      case Op::While: return generic("while", i, {});
      case Op::RoundToBfloat:
        return concat("stablehlo.reduce_precision ", names(i.operands), ", format = e8m7", plain());
      case Op::Iota: return concat("stablehlo.iota dim = ", l[0][0], plain());
      case Op::Reshape: return pretty("reshape", i);
      case Op::Broadcast: return pretty("broadcast_in_dim", i, ", dims = " + list(l[0]));
      case Op::Transpose: return pretty("transpose", i, ", dims = " + list(l[0]));
      case Op::Reverse: return generic("reverse", i, "dimensions = " + array(l[0]));
      case Op::Slice: return slice(i);
      case Op::Pad:
        return pretty("pad", i,
                      concat(", low = ", list(l[0]), ", high = ", list(l[1]),
                             ", interior = ", list(Dims(l[0].size()))));
      case Op::Concatenate: return pretty("concatenate", i, concat(", dim = ", l[0][0]));
      case Op::DynamicSlice:
        return pretty("dynamic_slice", i, ", sizes = " + list(i.results[0].dims));
      case Op::DynamicUpdate: return pretty("dynamic_update_slice", i);
      case Op::Gather:
        return generic(
            "gather", i,
            concat("dimension_numbers = #stablehlo.gather<offset_dims = ", list(l[0]),
                   ", collapsed_slice_dims = ", list(l[1]), ", start_index_map = ", list(l[2]),
                   ", index_vector_dim = ", index_vector_dim(), ">, slice_sizes = ", array(l[3])));
      case Op::Scatter:
        return generic(
            "scatter", i,
            concat("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                   list(l[0]), ", inserted_window_dims = ", list(l[1]),
                   ", scatter_dims_to_operand_dims = ", list(l[2]),
                   ", index_vector_dim = ", index_vector_dim(), '>'));
      case Op::Reduce:
        return concat("stablehlo.reduce(", name(i.operands[0]), " init: ", name(i.operands[1]),
                      ") applies stablehlo.", module_.bodies[i.body].instructions.back().word,
                      " across dimensions = ", list(l[0]), signature(i));
      case Op::ReduceWindow:
        return generic(
            "reduce_window", i,
            concat("window_dimensions = ", array(l[0]), ", window_strides = ", array(l[1]),
                   ", window_dilations = ", array(l[2]), ", ", padding(l[3], l[4])));
      case Op::Sort:
        return generic("sort", i, concat("dimension = ", l[0][0], " : i64, is_stable = true"));
      case Op::Dot:
        return pretty(
            "dot_general", i,
            concat(l[0].empty() ? "" : concat(", batching_dims = ", list(l[0]), " x ", list(l[0])),
                   ", contracting_dims = ", list(l[1]), " x ", list(l[2]), ", precision = [",
                   precision(i), ", ", precision(i), ']'));
      case Op::Convolution:
        return generic("convolution", i,
                       concat("dimension_numbers = #stablehlo.conv<", convolution_labels(i.word),
                              ">, window_strides = ", array(l[0]), ", ", padding(l[1], l[2]),
                              ", lhs_dilation = ", array(l[3]), ", rhs_dilation = ", array(l[4]),
                              ", feature_group_count = ", l[5][0], " : i64, batch_group_count = ",
                              l[5][1], " : i64, precision_config = [#stablehlo<precision ",
                              precision(i), ">, #stablehlo<precision ", precision(i), ">]"));
      case Op::Fft: return pretty("fft", i, concat(", type = ", i.word, ", length = ", list(l[0])));
      case Op::AllReduce: return collective("all_reduce", i, "");
      case Op::ReduceScatter: return collective("reduce_scatter", i, ", scatter_dimension = 0");
      case Op::AllGather: return collective("all_gather", i, ", all_gather_dim = 0");
      case Op::AllToAll:
        return collective(
            "all_to_all", i,
            concat(", split_dimension = 0, concat_dimension = 0, split_count = ", l[1][0]));
      default: return custom_call(i);
    }
  }

  const Module& module_;
  const Computation& computation_;
  const std::vector<Location>& locations_;
  Meshes& meshes_;
  bool is_main_;
  std::string prefix_;  // a region may not hide the names of one around it
};

}  // namespace

std::string to_stablehlo(const Module& module, const std::vector<Location>& locations) {
  Meshes meshes(module.partitions);
  const Printer printer(module, -1, locations, meshes);
  std::string function = concat("  func.func public @main(", printer.parameters(), ") -> (");
  append(function, printer.result_types(), ") {\n");
  append(function, printer.body(), "  }\n");
  const std::string attributes =
      module.partitions * module.replicas == 1
          ? ""
          : concat("attributes {mhlo.num_partitions = ", module.partitions,
                   " : i32, mhlo.num_replicas = ", module.replicas, " : i32} ");
  return concat("module @tarry ", attributes, "{\n", meshes.declarations(), function, "}\n");
}

}  // namespace tarry::hlo
