// XLA's own text form.
#include <algorithm>
#include <cmath>
#include <map>

#include "hlo/literals.h"
#include "ir/strided.h"
#include "ir/text.h"

namespace tarry::hlo {
namespace {

constexpr std::array kElements{"pred", "u8",  "s8",  "s16", "s32", "s64", "f16",
                               "bf16", "f32", "f64", "u32", "u64", "c64", "c128"};
constexpr std::array kPrecisions{"default", "high", "highest"};

std::string list(const Dims& dims) { return concat('{', join(dims, ","), '}'); }

std::string type(const Shape& shape) {
  Dims layout = ir::all_dims(static_cast<int>(shape.dims.size()));
  std::ranges::reverse(layout);
  return concat(kElements.at(static_cast<size_t>(shape.element)), '[', join(shape.dims, ","), ']',
                layout.empty() ? "" : list(layout));
}

std::string tuple(const std::vector<Shape>& shapes) {
  std::vector<std::string> types;
  for (const Shape& shape : shapes) types.push_back(type(shape));
  return concat('(', join(types, ", "), ')');
}

std::string padding(const Dims& low, const Dims& high) {
  std::vector<std::string> pairs;
  for (size_t d = 0; d < low.size(); ++d) pairs.push_back(concat(low[d], '_', high[d]));
  return join(pairs, "x");
}

std::string literal(const Instruction& constant) {
  const Element element = constant.results[0].element;
  const int64_t bits = constant.lists[0][0];
  if (element == Element::Pred) return bits != 0 ? "true" : "false";
  if (!is_float(element)) return std::to_string(bits);
  return std::isnan(std::bit_cast<double>(bits)) ? "nan" : digits_of(constant);
}

std::string opcode(const Instruction& i) {
  static const std::map<Op, std::string> kNames{
      {Op::Parameter, "parameter"},
      {Op::Constant, "constant"},
      {Op::Compare, "compare"},
      {Op::Barrier, "opt-barrier"},
      {Op::Constraint, "custom-call"},
      {Op::Unsharded, "custom-call"},
      {Op::While, "while"},
      {Op::RoundToBfloat, "reduce-precision"},
      {Op::Iota, "iota"},
      {Op::Reshape, "reshape"},
      {Op::Broadcast, "broadcast"},
      {Op::Transpose, "transpose"},
      {Op::Reverse, "reverse"},
      {Op::Slice, "slice"},
      {Op::Pad, "pad"},
      {Op::Concatenate, "concatenate"},
      {Op::DynamicSlice, "dynamic-slice"},
      {Op::DynamicUpdate, "dynamic-update-slice"},
      {Op::Gather, "gather"},
      {Op::Scatter, "scatter"},
      {Op::Reduce, "reduce"},
      {Op::ReduceWindow, "reduce-window"},
      {Op::Sort, "sort"},
      {Op::Dot, "dot"},
      {Op::Convolution, "convolution"},
      {Op::Fft, "fft"},
      {Op::CustomCall, "custom-call"},
      {Op::AllReduce, "all-reduce"},
      {Op::ReduceScatter, "reduce-scatter"},
      {Op::AllGather, "all-gather"},
      {Op::AllToAll, "all-to-all"},
  };
  if (i.op != Op::Elementwise) return kNames.at(i.op);
  std::string name = i.word;
  std::ranges::replace(name, '_', '-');
  return name;
}

class Printer {
 public:
  // Prints the main computation if `body` is -1.
  Printer(const Module& module, int body, const std::vector<Location>& locations)
      : module_(module),
        computation_(body < 0 ? module.main : module.bodies[body]),
        locations_(locations),
        suffix_(body < 0 ? "" : concat('_', body)) {}

  std::string run(std::string_view name, bool always_a_tuple, bool takes_a_tuple) const {
    std::vector<std::string> parameters;
    std::vector<Shape> taken;
    for (const Instruction& i : computation_.instructions) {
      if (i.op != Op::Parameter) break;
      parameters.push_back(concat(whole(static_cast<int>(taken.size())), ": ", type(i.results[0])));
      taken.push_back(i.results[0]);
    }
    std::string lines;
    if (takes_a_tuple) {
      parameters = {concat("state", suffix_, ": ", tuple(taken))};
      lines = concat("  %state", suffix_, " = ", tuple(taken), " parameter(0)\n");
    }
    for (int n = 0; n < std::ssize(computation_.instructions); ++n) {
      const Instruction& i = computation_.instructions[n];
      if (i.op == Op::Parameter && takes_a_tuple) {
        append(lines, "  %", whole(n), " = ", type(i.results[0]), " get-tuple-element(%state",
               suffix_, "), index=", n, '\n');
        continue;
      }
      if (has_one_tuple_operand(i))
        append(lines, "  ", arguments(n), " = ", tuple(i.results), " tuple(", names(i.operands),
               ")\n");
      const std::vector<Ref>& results = computation_.results;
      const bool is_root = !always_a_tuple && results.size() == 1 && results[0].instruction == n;
      append(lines, is_root ? "  ROOT %" : "  %", whole(n), " = ",
             i.results.size() == 1 ? type(i.results[0]) : tuple(i.results), ' ', opcode(i), '(',
             arguments(n), ')', attributes(i),
             i.sharding != nullptr ? ", sharding=" + to_string(*i.sharding) : "", metadata(i),
             '\n');
      for (int k = 0; i.results.size() > 1 && k < std::ssize(i.results); ++k) {
        append(lines, "  ", names({{n, k}}), " = ", type(i.results[k]), " get-tuple-element(%",
               whole(n), "), index=", k, '\n');
      }
    }
    std::vector<Shape> shapes;
    for (Ref ref : computation_.results) shapes.push_back(computation_.shape(ref));
    const bool is_tuple = always_a_tuple || shapes.size() != 1;
    const std::string result = is_tuple ? tuple(shapes) : type(shapes[0]);
    if (is_tuple)
      append(lines, "  ROOT %tuple", suffix_, " = ", result, " tuple(", names(computation_.results),
             ")\n");
    return concat(name, " (", join(parameters, ", "), ") -> ", result, " {\n", lines, "}\n");
  }

 private:
  std::string whole(int n) const {
    return concat(opcode(computation_.instructions[n]), suffix_, '.', n);
  }

  std::string names(const std::vector<Ref>& refs) const {
    std::vector<std::string> all;
    for (Ref ref : refs) {
      const bool alone = computation_.instructions[ref.instruction].results.size() == 1;
      all.push_back(concat('%', whole(ref.instruction), alone ? "" : concat('_', ref.result)));
    }
    return join(all, ", ");
  }

  static bool has_one_tuple_operand(const Instruction& i) {
    return i.op == Op::While || (i.op == Op::Barrier && i.operands.size() > 1);
  }

  std::string precision(const Instruction& i) const {
    const Element operands = computation_.shape(i.operands[0]).element;
    const char* const name =
        kPrecisions.at(static_cast<size_t>(precision_of(module_, i.op, operands)));
    return concat(", operand_precision={", name, ',', name, '}');
  }

  std::string arguments(int n) const {
    const Instruction& i = computation_.instructions[n];
    if (has_one_tuple_operand(i)) return concat('%', whole(n), "_operands");
    if (i.op == Op::Parameter) return std::to_string(i.lists[0][0]);
    return i.op == Op::Constant ? literal(i) : names(i.operands);
  }

  std::string metadata(const Instruction& i) const {
    if (i.origin < 0 || i.origin >= std::ssize(locations_)) return {};
    const Location& where = locations_[i.origin];
    return concat(", metadata={op_name=", quoted(where.op, 8),
                  " source_file=", quoted(where.file, 8), " source_line=", std::max(where.line, 0),
                  '}');
  }

  std::string convolution(const Instruction& i) const {
    const std::vector<Dims>& l = i.lists;
    const Dims& kernel = computation_.shape(i.operands[1]).dims;
    return concat(", window={size=", join(Dims(kernel.begin() + 2, kernel.end()), "x"),
                  " stride=", join(l[0], "x"), " pad=", padding(l[1], l[2]),
                  " lhs_dilate=", join(l[3], "x"), " rhs_dilate=", join(l[4], "x"),
                  "}, dim_labels=", i.word, ", feature_group_count=", l[5][0],
                  ", batch_group_count=", l[5][1], precision(i));
  }

  std::string attributes(const Instruction& i) const {
    const std::vector<Dims>& l = i.lists;
    const std::string applies = concat(", to_apply=%region", i.body);
    const auto index_vector = [&] {
      return concat(", index_vector_dim=", computation_.shape(i.operands[1]).dims.size() - 1);
    };
    switch (i.op) {
      case Op::Compare: return ", direction=" + i.word;
      case Op::Constraint: return ", custom_call_target=\"Sharding\"";
      case Op::Unsharded: {
        Dims others = ir::all_dims(static_cast<int>(i.results[0].dims.size()));
        others.erase_if([&](int64_t d) { return std::ranges::count(l[0], d) > 0; });
        return concat(R"(, custom_call_target="Sharding", backend_config="unspecified_dims=[)",
                      join(others, ","), R"(]", sharding={replicated})");
      }
      case Op::While: return concat(", condition=%region", i.body + 1, ", body=%region", i.body);
      case Op::RoundToBfloat: return ", exponent_bits=8, mantissa_bits=7";
      case Op::Iota: return concat(", iota_dimension=", l[0][0]);
      case Op::Broadcast:
      case Op::Transpose:
      case Op::Reverse:
      case Op::Concatenate: return ", dimensions=" + list(l[0]);
      case Op::Slice: {
        std::vector<std::string> ranges;
        for (size_t d = 0; d < l[0].size(); ++d)
          ranges.push_back(concat('[', l[0][d], ':', l[1][d], ']'));
        return concat(", slice={", join(ranges, ", "), '}');
      }
      case Op::Pad: return ", padding=" + padding(l[0], l[1]);
      case Op::DynamicSlice: return ", dynamic_slice_sizes=" + list(i.results[0].dims);
      case Op::Gather:
        return concat(", offset_dims=", list(l[0]), ", collapsed_slice_dims=", list(l[1]),
                      ", start_index_map=", list(l[2]), index_vector(),
                      ", slice_sizes=", list(l[3]));
      case Op::Scatter:
        return concat(", update_window_dims=", list(l[0]), ", inserted_window_dims=", list(l[1]),
                      ", scatter_dims_to_operand_dims=", list(l[2]), index_vector(), applies);
      case Op::Reduce: return concat(", dimensions=", list(l[0]), applies);
      case Op::ReduceWindow:
        return concat(", window={size=", join(l[0], "x"), " stride=", join(l[1], "x"),
                      " pad=", padding(l[3], l[4]), " rhs_dilate=", join(l[2], "x"), '}', applies);
      case Op::Sort: return concat(", dimensions=", list(l[0]), ", is_stable=true", applies);
      case Op::Dot:
        return concat(
            l[0].empty() ? ""
                         : concat(", lhs_batch_dims=", list(l[0]), ", rhs_batch_dims=", list(l[0])),
            ", lhs_contracting_dims=", list(l[1]), ", rhs_contracting_dims=", list(l[2]),
            precision(i));
      case Op::Convolution: return convolution(i);
      case Op::Fft: return concat(", fft_type=", i.word, ", fft_length=", list(l[0]));
      case Op::CustomCall:
        return concat(", custom_call_target=", quoted(i.word, 8),
                      l[0][0] != 0 ? ", custom_call_has_side_effect=true" : "");
      case Op::AllReduce:
      case Op::ReduceScatter:
      case Op::AllGather:
      case Op::AllToAll:
        return concat(", replica_groups={", replica_groups(i, '{', '}'), '}',
                      i.op == Op::AllReduce ? "" : ", dimensions={0}", i.body < 0 ? "" : applies);
      default: return {};
    }
  }

  const Module& module_;
  const Computation& computation_;
  const std::vector<Location>& locations_;
  std::string suffix_;  // names are unique in the whole module
};

}  // namespace

std::string to_hlo(const Module& module, const std::vector<Location>& locations) {
  std::string text =
      concat("HloModule tarry",
             module.replicas > 1 ? concat(", replica_count=", module.replicas) : "", "\n\n");
  std::vector<bool> takes_a_tuple(module.bodies.size());
  const auto note_loops = [&](const Computation& computation) {
    for (const Instruction& i : computation.instructions) {
      if (i.op == Op::While) takes_a_tuple[i.body] = takes_a_tuple[i.body + 1] = true;
    }
  };
  note_loops(module.main);
  std::ranges::for_each(module.bodies, note_loops);
  for (int b = 0; b < std::ssize(module.bodies); ++b)
    append(text, Printer(module, b, locations).run(concat("%region", b), false, takes_a_tuple[b]),
           '\n');
  return text + Printer(module, -1, locations).run("ENTRY %main", true, false);
}

}  // namespace tarry::hlo
