// Writes the inner loops of routines, such as a matmul's tiles. Each is a function that takes a
// pointer to one struct of arguments. It serves every shape, and so is compiled once.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cpu/codegen/writer.h"
#include "cpu/support/host.h"

namespace tarry::cpu {

// A set of such functions, which are compiled together. A subclass holds the pointers to them, and
// defines them in `void emit(RoutineEmitter&)`.
struct RoutineKernels {
  // Whether packing weights calls them. They must then use no instruction of one processor's alone.
  static constexpr bool kServesPacking = false;

  int64_t lanes = 0;
  std::shared_ptr<void> code;
};

class RoutineEmitter : public Writer {
 public:
  using Masked = std::function<void(const Reg& index, const Reg& mask)>;

  // `stored` is the dtype in memory. Arithmetic is in `dtype`, which is float32 for 16-bit floats.
  // Unless it `writes_code`, it only lists the functions.
  RoutineEmitter(ir::DType stored, const Target& target, bool writes_code = true);

  // Emits a function. `bind` later stores its address in `slot`.
  template <class Arguments>
  void define(std::string_view name, void (*&slot)(const Arguments*),
              const std::function<void()>& body) {
    names_.push_back(concat(name, '_', name_of(stored)));
    setters_.emplace_back(
        [&slot](void* address) { slot = reinterpret_cast<void (*)(const Arguments*)>(address); });
    if (!writes_code) return;
    begin_function(names_.back(), "ptr noalias %arguments");
    members_.clear();
    body();
    end_function();
  }
  const std::vector<std::string>& names() const { return names_; }
  void bind(const Module& module) const;

  // The members of the struct of arguments, by their offsets. Each is loaded once, on entry.
  Reg pointer(size_t offset) { return member(offset, "ptr"); }
  Reg number(size_t offset) { return member(offset, "i64"); }
  Reg member(size_t offset, std::string_view type);
  // Loads a member at this point instead, so that it takes no register until then.
  Reg reread(size_t offset, std::string_view type);
  // table[i], for a table of int64_t.
  Reg entry(const Reg& table, const Reg& i) { return load(advance(table, "i64", i), "i64", 1); }

  // Addresses, with offsets counted in bytes, and then in elements.
  Reg past(const Reg& base, const Reg& bytes) { return advance(base, "i8", bytes); }
  Reg past(const Reg& base, int64_t bytes) { return past(base, integer(bytes)); }
  Reg at(const Reg& base, const Reg& elements) { return advance(base, element, elements); }
  Reg at(const Reg& base, const Reg& i, const Reg& stride) {
    return at(base, op("mul", i, stride));
  }
  Reg vector(const Reg& from, const Reg& mask = {}) { return load(from, element, lanes, mask); }
  Reg broadcast(const Reg& from) { return splat(load(from, element, 1), lanes); }
  Reg constant(double value) { return splat(real(value, element), lanes); }
  // Into the L1 or the L2 cache.
  void prefetch(const Reg& address, int level = 1);
  // Hides how an address or a number was computed from LLVM. Otherwise it gives each access of an
  // unrolled loop an induction variable of its own, runs out of registers, and spills them.
  // On a vector of sums, it keeps LLVM from regrouping the additions, to the same effect.
  Reg opaque(const Reg& x);
  // Keeps LLVM from moving loads to before this point, where their values would be spilled.
  void keep_order() { line(R"(call void asm sideeffect "", "~{memory}"() nounwind)"); }
  // Both of those. LLVM must also have computed `x` by this point.
  Reg in_order(const Reg& x);
  Reg is_set(const Reg& pointer) { return compare("icmp ne", pointer, {"null", "ptr"}); }

  // A mask of the first `count` lanes.
  Reg first_lanes(const Reg& count) { return first_lanes(count, lanes); }
  Reg first_lanes(const Reg& count, int width);
  // Covers `count` elements with whole vectors, and then a masked one if need be.
  void for_vectors(const Reg& count, const Masked& body) { for_vectors(count, lanes, body); }
  void for_vectors(const Reg& count, int width, const Masked& body);
  // Gives `body` the mask of the first `count` lanes, or none if that is all of them: on some
  // processors a masked store takes ten times as long.
  void with_mask(const Reg& count, const std::function<void(const Reg& mask)>& body);
  // min(i, limit - 1), for each i below `count`.
  std::vector<Reg> clamped(int count, const Reg& limit);

  std::vector<Variable> zeros(int count);
  // sum += a * b
  void accumulate(const Variable& sum, const Reg& a, const Reg& b);

  const Target target;
  const ir::DType stored;
  const ir::DType dtype;
  const std::string_view element;  // LLVM's name for `dtype`
  const int lanes;
  const bool writes_code;

 private:
  char register_class(const Reg& x) const;  // in inline assembly

  std::map<size_t, Reg> members_;
  std::vector<std::string> names_;
  std::vector<std::function<void(void*)>> setters_;
};

}  // namespace tarry::cpu
