#include "trace/debug/drawing.h"

#include <map>

#include "ir/text.h"
#include "trace/debug/describe.h"

namespace tarry::trace {
namespace {

using Edge = Drawing::Edge;

std::string tuple(const ir::Dims& dims) { return concat('(', join(dims, ", "), ')'); }

std::vector<std::string> view_attributes(const TensorType& type, int64_t offset) {
  return {"stride=" + tuple(type.layout.strides), concat("offset=", offset)};
}

class Drawer {
 public:
  Drawer(const Tape& tape, Frontend& frontend) : tape_(tape), frontend_(frontend) {
    for (const Slot& slot : tape.slots()) has_data_[slot.storage.get()] = slot.is_input;
  }

  void add_entries(const std::vector<bool>& needed) {
    for (int e = 0; e < std::ssize(needed); ++e) {
      if (needed[e]) add_entry(e);
    }
  }

  void add_root(const Root& root) {
    drawing_.roots.push_back(read(*root.storage, root.type, root.offset));
  }
  void add_root(const LazyStorage& storage) { drawing_.roots.push_back(values_.at(&storage).edge); }
  Drawing finish() && { return std::move(drawing_); }

 private:
  // A storage's current value, and the layout in which its node shows it.
  struct Value {
    Edge edge;
    TensorType type;
  };

  Edge add(Drawing::Node node) {
    drawing_.nodes.push_back(std::move(node));
    return {static_cast<int>(drawing_.nodes.size()) - 1, 0};
  }

  void note_sharding(const LazyStorage& storage, Edge edge) {
    if (const ir::Sharding* const sharding = storage.sharding)
      drawing_.nodes[edge.node].attributes.push_back("sharding=" + to_string(*sharding));
  }

  // Data is shown in the layout of its first use, or flat if that is only a part of it.
  Value& value_of(const LazyStorage& storage, const TensorType& use) {
    if (const auto known = values_.find(&storage); known != values_.end()) return known->second;
    TensorType type = use;
    if (!use.fills(storage.bytes)) type.layout = {{storage.bytes / use.element_bytes}, {1}};
    const bool has_data =
        has_data_.contains(&storage) ? has_data_[&storage] : storage.future != nullptr;
    const Edge edge = add({has_data ? "xla::device_data" : "aten::empty",
                           {describe(type)},
                           {},
                           {concat("device=xla:", storage.device)}});
    note_sharding(storage, edge);
    return values_[&storage] = {edge, type};
  }

  Edge read(const LazyStorage& storage, const TensorType& type, int64_t offset) {
    const Value value = value_of(storage, type);
    if (value.type.layout == type.layout && value.type.dtype_name == type.dtype_name)
      return value.edge;
    return add({"aten::as_strided", {describe(type)}, {value.edge}, view_attributes(type, offset)});
  }

  void write(const LazyStorage& storage, const TensorType& type, int64_t offset, Edge update) {
    if (type.fills(storage.bytes)) {
      values_[&storage] = {update, type};
      return;
    }
    Value& value = value_of(storage, type);
    value.edge = add({"aten::as_strided_scatter",
                      {describe(value.type)},
                      {value.edge, update},
                      view_attributes(type, offset)});
  }

  void add_entry(int e) {
    const Entry& entry = tape_.entries()[e];
    const Signature& signature = *entry.signature;
    const runtime::RuntimeScalar* runtime_scalars =
        tape_.runtime_scalars().data() + entry.first_runtime_scalar;
    const auto slots = tape_.operands(entry);
    const auto storage = [&](int slot) -> const LazyStorage& {
      return *tape_.slots()[slot].storage;
    };

    Drawing::Node node{.op = signature.name(),
                       .attributes = signature.settings(runtime_scalars + slots.size()),
                       .entry = e};
    for (const TensorType* type : signature.outputs()) node.shapes.push_back(describe(*type));
    for (size_t i = 0; i < slots.size(); ++i) {
      if (signature.operands[i].read)
        node.operands.push_back(
            read(storage(slots[i]), signature.operands[i].type, runtime_scalars[i]));
    }
    const Place place = frontend_.place(entry.site);
    node.location = concat(place.file.substr(place.file.rfind('/') + 1), ':', place.line);

    Edge output = add(std::move(node));
    for (size_t i = 0; i < signature.results.size(); ++i, ++output.output) {
      values_[&storage(tape_.results(entry)[i])] = {output, signature.results[i]};
      note_sharding(storage(tape_.results(entry)[i]), output);
    }
    for (size_t i = 0; i < slots.size(); ++i) {
      if (!signature.operands[i].written) continue;
      write(storage(slots[i]), signature.operands[i].type, runtime_scalars[i], output);
      ++output.output;
    }
  }

  const Tape& tape_;
  Frontend& frontend_;
  std::map<const LazyStorage*, bool> has_data_;
  std::map<const LazyStorage*, Value> values_;
  Drawing drawing_;
};

std::string shape_of(const Drawing::Node& node) {
  return node.shapes.size() == 1 ? node.shapes[0] : concat('(', join(node.shapes, ", "), ')');
}

// File names and string arguments are the user's, and must not end a line or a label.
std::string escaped(std::string_view text, bool in_quotes) {
  std::string out;
  for (char c : text) {
    if (in_quotes && (c == '"' || c == '\\')) out += '\\';
    if (in_quotes && c == '&') {
      out += "&amp;";
    } else {
      out += static_cast<unsigned char>(c) < ' ' ? '?' : c;
    }
  }
  return out;
}

// By node: its attributes, its place and the roots that it is.
std::vector<std::vector<std::string>> annotations(const Drawing& drawing) {
  std::vector<std::vector<std::string>> all;
  for (const Drawing::Node& node : drawing.nodes) {
    all.push_back(node.attributes);
    if (!node.location.empty()) all.back().push_back("location=" + node.location);
  }
  for (size_t k = 0; k < drawing.roots.size(); ++k)
    all[drawing.roots[k].node].push_back(concat("ROOT=", k));
  return all;
}

}  // namespace

Drawing draw(const Tape& tape, const std::vector<Root>& roots, Frontend& frontend) {
  std::vector<const LazyStorage*> storages;
  for (const Root& root : roots) storages.push_back(root.storage);
  Drawer drawer(tape, frontend);
  drawer.add_entries(tape.needed_entries(tape.pending_among(storages), false));
  for (const Root& root : roots) drawer.add_root(root);
  return std::move(drawer).finish();
}

Drawing draw(const Tape& tape, const std::vector<bool>& wanted, Frontend& frontend) {
  Drawer drawer(tape, frontend);
  drawer.add_entries(tape.needed_entries(wanted));
  for (size_t s = 0; s < wanted.size(); ++s) {
    if (wanted[s]) drawer.add_root(*tape.slots()[s].storage);
  }
  return std::move(drawer).finish();
}

std::string to_text(const Drawing& drawing) {
  const auto notes = annotations(drawing);
  std::string text = "IR {\n";
  for (size_t n = 0; n < drawing.nodes.size(); ++n) {
    const Drawing::Node& node = drawing.nodes[n];
    std::vector<std::string> operands;
    for (const Edge& edge : node.operands) {
      operands.push_back(concat('%', edge.node));
      if (drawing.nodes[edge.node].shapes.size() > 1) append(operands.back(), '.', edge.output);
    }
    append(text, "  %", n, " = ", shape_of(node), ' ', node.op, '(', join(operands, ", "), ')');
    for (const std::string& note : notes[n]) append(text, ", ", escaped(note, false));
    text += '\n';
  }
  return text + "}\n";
}

std::string to_dot(const Drawing& drawing) {
  const auto notes = annotations(drawing);
  std::string text = "digraph G {\n";
  for (size_t n = 0; n < drawing.nodes.size(); ++n) {
    const Drawing::Node& node = drawing.nodes[n];
    append(text, "  node", n, " [label=\"", node.op, "\\n", shape_of(node));
    for (const std::string& note : notes[n]) append(text, "\\n", escaped(note, true));
    text += "\"]\n";
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Edge& edge = node.operands[i];
      std::vector<std::string> choices;
      if (node.operands.size() > 1) choices.push_back(concat("i=", i));
      if (drawing.nodes[edge.node].shapes.size() > 1) choices.push_back(concat("o=", edge.output));
      append(text, "  node", edge.node, " -> node", n);
      if (!choices.empty()) append(text, " [label=\"", join(choices, ","), "\"]");
      text += '\n';
    }
  }
  return text + "}\n";
}

}  // namespace tarry::trace
