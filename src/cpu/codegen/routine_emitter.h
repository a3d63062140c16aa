// Writes the inner loops of the whole primitives. Each takes one struct, and serves every shape.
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
  int64_t lanes = 0;
  std::shared_ptr<void> code;
};

class RoutineEmitter : public Writer {
 public:
  using Masked = std::function<void(const Reg& index, const Reg& mask)>;

  // Arithmetic is in the math type of `stored`.
  RoutineEmitter(ir::DType stored, const Target& target);

  // `slot` is set by `bind`.
  template <class Arguments>
  void define(std::string_view name, void (*&slot)(const Arguments*),
              const std::function<void()>& body) {
    names_.push_back(concat(name, '_', name_of(stored)));
    setters_.emplace_back(
        [&slot](void* address) { slot = reinterpret_cast<void (*)(const Arguments*)>(address); });
    begin_function(names_.back(), "ptr noalias %arguments");
    members_.clear();
    body();
    end_function();
  }
  const std::vector<std::string>& names() const { return names_; }
  void bind(const Module& module) const;

  // The members of the struct, by their offsets.
  Reg pointer(size_t offset) { return member(offset, "ptr"); }
  Reg number(size_t offset) { return member(offset, "i64"); }
  Reg member(size_t offset, std::string_view type);
  // Reads it here, so that it needs no register until now.
  Reg reread(size_t offset, std::string_view type);
  Reg entry(const Reg& table, const Reg& i) { return load(advance(table, "i64", i), "i64", 1); }

  Reg at(const Reg& base, const Reg& elements) { return advance(base, element, elements); }
  Reg at(const Reg& base, const Reg& i, const Reg& stride) {
    return at(base, op("mul", i, stride));
  }
  Reg vector(const Reg& from, const Reg& mask = {}) { return load(from, element, lanes, mask); }
  Reg broadcast(const Reg& from) { return splat(load(from, element, 1), lanes); }
  Reg constant(double value) { return splat(real(value, element), lanes); }
  void prefetch(const Reg& address, int level = 1);
  // An address or a number, of which LLVM is to know nothing. Left to itself, it gives each access
  // of an unrolled loop a register of its own, and then spills them.
  Reg opaque(const Reg& x);
  Reg is_set(const Reg& pointer) { return compare("icmp ne", pointer, {"null", "ptr"}); }

  Reg first_lanes(const Reg& count);
  // Covers `count` elements with whole vectors, and then a masked one if need be.
  void for_vectors(const Reg& count, const Masked& body);
  // Gives `body` the mask of the first `count` lanes, or none if that is all of them: on some
  // processors a masked store takes ten times as long.
  void with_mask(const Reg& count, const std::function<void(const Reg& mask)>& body);
  // 0, 1, ... count - 1, of which those from `limit` on repeat the one before it.
  std::vector<Reg> clamped(int count, const Reg& limit);

  std::vector<Variable> zeros(int count);
  void accumulate(const Variable& sum, const Reg& a, const Reg& b);

  const Target target;
  const ir::DType stored;
  const ir::DType dtype;
  const std::string_view element;
  const int lanes;

 private:
  std::map<size_t, Reg> members_;
  std::vector<std::string> names_;
  std::vector<std::function<void(void*)>> setters_;
};

}  // namespace tarry::cpu
