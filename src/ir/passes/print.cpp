#include <bit>
#include <sstream>

#include "ir/passes.h"
#include "ir/text.h"

namespace tarry::ir {

std::string to_string(const Graph& graph, const Node& node) {
  std::vector<std::string> results;
  std::vector<std::string> operands;
  for (ValueId v = node.result; v < node.result + node.result_count; ++v) {
    results.push_back(concat('%', v, ": ", to_string(graph.type(v))));
  }
  for (ValueId operand : node.operands) operands.push_back(concat('%', operand));
  std::string line = concat(join(results, ", "), " = ", info(node.prim).name);
  if (node.callee) append(line, ' ', node.callee->name());
  if (!operands.empty()) append(line, '(', join(operands, ", "), ')');
  if (node.prim == Prim::Constant && is_float(graph.type(node.result).dtype)) {
    append(line, " [", (std::ostringstream() << std::bit_cast<double>(node.attrs[0])).str(), ']');
  } else if (node.prim == Prim::Shard) {
    append(line, ' ', to_string(*Sharding::with_id(node.attrs[0])));
  } else if (!node.attrs.empty()) {
    append(line, " [", join(node.attrs, ", "), ']');
  }
  return line;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes) append(text, to_string(graph, node), '\n');
  text += "return";
  for (ValueId output : graph.outputs) append(text, " %", output);
  return text + '\n';
}

}  // namespace tarry::ir
