// Writes LLVM IR as text, so that an emitter reads like its output.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/text.h"

namespace tarry::cpu {

// An SSA value or a literal. Operations splat scalar operands to match vector ones.
struct Reg {
  std::string name;
  std::string_view element;  // such as "float" or "i32"
  int lanes = 1;

  explicit operator bool() const { return !name.empty(); }
  std::string type() const;
  std::string typed() const { return concat(type(), ' ', name); }
  // As it appears in the name of an intrinsic, such as "v8f32".
  std::string mangled() const;
};

Reg integer(int64_t value, std::string_view element = "i64");
Reg real(double value, std::string_view element = "float");

class Writer {
 public:
  void begin_function(std::string_view name, std::string_view parameters);
  void end_function();
  // All functions so far, with the declarations that they need.
  std::string module() const;

  template <class... Parts>
  void line(const Parts&... parts) {
    append(body_, "  ", parts..., '\n');
  }

  // Emits an instruction, and returns its result.
  template <class... Parts>
  Reg assign(std::string_view element, int lanes, const Parts&... parts) {
    Reg result{concat("%v", next_++), element, lanes};
    line(result.name, " = ", parts...);
    return result;
  }

  Reg splat(const Reg& x, int lanes);
  Reg op(std::string_view opcode, const Reg& a, const Reg& b);
  Reg compare(std::string_view predicate, const Reg& a, const Reg& b);
  Reg select(const Reg& condition, const Reg& a, const Reg& b);
  Reg cast(std::string_view opcode, const Reg& x, std::string_view element);
  // The same bits, as another number of lanes.
  Reg reinterpret(const Reg& x, std::string_view element, int lanes);
  // Picks from the lanes of `a` followed by those of `b`: the listed ones, or `lanes` from `first`
  // on.
  Reg shuffle(const Reg& a, const Reg& b, const std::vector<int>& picks);
  Reg shuffle(const Reg& a, const Reg& b, int first, int lanes);
  // a[0], b[0], a[1], b[1] and so on.
  Reg zip(const Reg& a, const Reg& b);
  // 0, 1, ... lanes - 1.
  static Reg lane_numbers(int lanes, std::string_view element);

  // Pointer arithmetic, in units of `element`.
  Reg advance(const Reg& pointer, std::string_view element, const Reg& elements);
  // With one pointer the lanes are consecutive, and a vector of pointers gathers or scatters. Lanes
  // that are masked off read as 0.
  Reg load(const Reg& from, std::string_view element, int lanes, const Reg& mask = {});
  void store(const Reg& to, const Reg& x, const Reg& mask = {});

  // `result` gives only the type to return. If it is empty, the function is void.
  Reg call(const std::string& function, const Reg& result, const std::vector<Reg>& arguments);
  // An intrinsic whose operands and result all have one type.
  Reg intrinsic(std::string_view name, std::vector<Reg> arguments);

  // A mutable local, which LLVM turns into registers.
  struct Variable {
    Reg slot;
    Reg like;  // its initial value, which gives its type
  };
  Variable variable(const Reg& initial);
  Reg get(const Variable& variable);
  void set(const Variable& variable, const Reg& value);

  void loop(const Reg& start, const Reg& end, int64_t step,
            const std::function<void(const Reg&)>& body);
  // A do-while loop, whose condition `body` returns.
  void repeat(const std::function<Reg()>& body);
  void when(const Reg& condition, const std::function<void()>& body);
  // Puts straight-line code at the start of the function.
  void at_entry(const std::function<void()>& body);

 private:
  void label(std::string_view name) { append(body_, name, ":\n"); }

  std::string functions_;
  std::set<std::string> declarations_;
  std::string head_;  // the open function up to its allocas
  std::string body_;
  int next_ = 0;
};

}  // namespace tarry::cpu
