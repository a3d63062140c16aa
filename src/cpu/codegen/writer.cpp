#include "cpu/codegen/writer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>
#include <numeric>

namespace tarry::cpu {

std::string Reg::type() const {
  return lanes == 1 ? std::string(element) : concat('<', lanes, " x ", element, '>');
}

std::string Reg::mangled() const {
  std::string_view scalar = element;
  if (element == "bfloat") scalar = "bf16";
  if (element == "float") scalar = "f32";
  if (element == "double") scalar = "f64";
  if (element == "ptr") scalar = "p0";
  return lanes == 1 ? std::string(scalar) : concat('v', lanes, scalar);
}

Reg integer(int64_t value, std::string_view element) {
  if (element == "i1") return {value != 0 ? "true" : "false", element};
  return {std::to_string(value), element};
}

Reg real(double value, std::string_view element) {
  if (element == "float") value = static_cast<float>(value);
  std::array<char, 20> text{};
  std::snprintf(text.data(), text.size(), "0x%016" PRIX64, std::bit_cast<uint64_t>(value));
  return {text.data(), element};
}

void Writer::begin_function(std::string_view name, std::string_view parameters) {
  head_ = concat("define void @", name, '(', parameters, ") nounwind {\nentry:\n");
  body_.clear();
  next_ = 0;
}

void Writer::end_function() { append(functions_, head_, body_, "  ret void\n}\n\n"); }

std::string Writer::module() const {
  std::string text = functions_;
  for (const std::string& declaration : declarations_) text += declaration;
  return text;
}

Reg Writer::splat(const Reg& x, int lanes) {
  if (x.lanes >= lanes) return x;
  if (x.name[0] != '%') return {concat("splat (", x.typed(), ')'), x.element, lanes};
  const std::string type = Reg{{}, x.element, lanes}.type();
  const Reg one =
      assign(x.element, lanes, "insertelement ", type, " poison, ", x.typed(), ", i32 0");
  return assign(x.element, lanes, "shufflevector ", one.typed(), ", ", type, " poison, <", lanes,
                " x i32> zeroinitializer");
}

Reg Writer::op(std::string_view opcode, const Reg& a, const Reg& b) {
  const Reg left = splat(a, b.lanes);
  const Reg right = splat(b, a.lanes);
  return assign(a.element, left.lanes, opcode, ' ', left.typed(), ", ", right.name);
}

Reg Writer::compare(std::string_view predicate, const Reg& a, const Reg& b) {
  Reg result = op(predicate, a, b);
  result.element = "i1";
  return result;
}

Reg Writer::select(const Reg& condition, const Reg& a, const Reg& b) {
  const int lanes = std::max({condition.lanes, a.lanes, b.lanes});
  const Reg test = splat(condition, lanes);
  const Reg yes = splat(a, lanes);
  const Reg no = splat(b, lanes);
  return assign(a.element, lanes, "select ", test.typed(), ", ", yes.typed(), ", ", no.typed());
}

Reg Writer::cast(std::string_view opcode, const Reg& x, std::string_view element) {
  if (x.element == element) return x;
  return assign(element, x.lanes, opcode, ' ', x.typed(), " to ", Reg{{}, element, x.lanes}.type());
}

Reg Writer::reinterpret(const Reg& x, std::string_view element, int lanes) {
  return assign(element, lanes, "bitcast ", x.typed(), " to ", Reg{{}, element, lanes}.type());
}

Reg Writer::shuffle(const Reg& a, const Reg& b, const std::vector<int>& picks) {
  return assign(a.element, static_cast<int>(picks.size()), "shufflevector ", a.typed(), ", ",
                b.typed(), ", <", picks.size(), " x i32> <i32 ", join(picks, ", i32 "), '>');
}

Reg Writer::shuffle(const Reg& a, const Reg& b, int first, int lanes) {
  std::vector<int> picks(lanes);
  std::iota(picks.begin(), picks.end(), first);
  return shuffle(a, b, picks);
}

Reg Writer::zip(const Reg& a, const Reg& b) {
  std::vector<int> picks;
  for (int i = 0; i < a.lanes; ++i) picks.insert(picks.end(), {i, a.lanes + i});
  return shuffle(a, b, picks);
}

Reg Writer::advance(const Reg& pointer, std::string_view element, const Reg& elements) {
  return assign("ptr", std::max(pointer.lanes, elements.lanes), "getelementptr ", element, ", ",
                pointer.typed(), ", ", elements.typed());
}

// Nothing is promised about alignment, since a view may start at any element.
Reg Writer::load(const Reg& from, std::string_view element, int lanes, const Reg& mask) {
  const Reg zero{"zeroinitializer", element, lanes};
  if (lanes == 1 || (from.lanes == 1 && !mask)) {
    return assign(element, lanes, "load ", zero.type(), ", ", from.typed(), ", align 1");
  }
  return call(concat("llvm.masked.", from.lanes == 1 ? "load." : "gather.", zero.mangled(), '.',
                     from.mangled()),
              zero, {from, integer(1, "i32"), mask ? mask : splat(integer(1, "i1"), lanes), zero});
}

void Writer::store(const Reg& to, const Reg& x, const Reg& mask) {
  if (x.lanes == 1 || (to.lanes == 1 && !mask))
    return line("store ", x.typed(), ", ", to.typed(), ", align 1");
  call(
      concat("llvm.masked.", to.lanes == 1 ? "store." : "scatter.", x.mangled(), '.', to.mangled()),
      {}, {x, to, integer(1, "i32"), mask ? mask : splat(integer(1, "i1"), x.lanes)});
}

Reg Writer::lane_numbers(int lanes, std::string_view element) {
  std::vector<std::string> numbers;
  for (int i = 0; i < lanes; ++i) numbers.push_back(concat(element, ' ', i));
  return {concat('<', join(numbers, ", "), '>'), element, lanes};
}

Reg Writer::call(const std::string& function, const Reg& result,
                 const std::vector<Reg>& arguments) {
  std::vector<std::string> types;
  std::vector<std::string> values;
  for (const Reg& argument : arguments) {
    types.push_back(argument.type());
    values.push_back(argument.typed());
  }
  const std::string callee =
      concat(result.element.empty() ? "void" : result.type(), " @", function);
  declarations_.insert(concat("declare ", callee, '(', join(types, ", "), ")\n"));
  const std::string text = concat("call ", callee, '(', join(values, ", "), ')');
  if (!result.element.empty()) return assign(result.element, result.lanes, text);
  line(text);
  return {};
}

Reg Writer::intrinsic(std::string_view name, std::vector<Reg> arguments) {
  const int lanes = std::ranges::max(arguments, {}, &Reg::lanes).lanes;
  for (Reg& argument : arguments) argument = splat(argument, lanes);
  return call(concat("llvm.", name, '.', arguments[0].mangled()), arguments[0], arguments);
}

Writer::Variable Writer::variable(const Reg& initial) {
  Variable variable{{concat("%v", next_++), "ptr"}, initial};
  append(head_, "  ", variable.slot.name, " = alloca ", initial.type(), '\n');
  set(variable, initial);
  return variable;
}

Reg Writer::get(const Variable& variable) {
  const Reg& like = variable.like;
  return assign(like.element, like.lanes, "load ", like.type(), ", ", variable.slot.typed());
}

void Writer::set(const Variable& variable, const Reg& value) {
  line("store ", splat(value, variable.like.lanes).typed(), ", ", variable.slot.typed());
}

void Writer::loop(const Reg& start, const Reg& end, int64_t step,
                  const std::function<void(const Reg&)>& body) {
  when(compare("icmp slt", start, end), [&] {
    const std::string name = concat("loop", next_++);
    line("br label %", name, ".before");
    label(name + ".before");
    line("br label %", name);
    label(name);
    const Reg index = assign("i64", 1, "phi i64 [", start.name, ", %", name, ".before], [%", name,
                             ".next, %", name, ".latch]");
    body(index);
    line("br label %", name, ".latch");
    label(name + ".latch");
    line('%', name, ".next = add nsw ", index.typed(), ", ", step);
    const Reg again = compare("icmp slt", {concat('%', name, ".next"), "i64"}, end);
    line("br ", again.typed(), ", label %", name, ", label %", name, ".after");
    label(name + ".after");
  });
}

void Writer::repeat(const std::function<Reg()>& body) {
  const std::string name = concat("repeat", next_++);
  line("br label %", name);
  label(name);
  const Reg again = body();
  line("br ", again.typed(), ", label %", name, ", label %", name, ".after");
  label(name + ".after");
}

void Writer::at_entry(const std::function<void()>& body) {
  std::swap(head_, body_);
  body();
  std::swap(head_, body_);
}

void Writer::when(const Reg& condition, const std::function<void()>& body) {
  const std::string name = concat("if", next_++);
  line("br ", condition.typed(), ", label %", name, ", label %", name, ".end");
  label(name);
  body();
  line("br label %", name, ".end");
  label(name + ".end");
}

}  // namespace tarry::cpu
