// Gives routines their generated functions. A subclass says where the machine code comes from.
#pragma once

#include <cstring>
#include <map>
#include <tuple>
#include <typeindex>

#include "cpu/codegen/routine_emitter.h"

namespace tarry::cpu {

class RoutineCache {
 public:
  virtual ~RoutineCache() = default;
  virtual Target target() = 0;

  // The generated functions of a RoutineKernels subclass, for one dtype. `options` go to its
  // constructor, and are at most a word of plain data.
  template <class Kernels, class... Options>
  std::shared_ptr<const Kernels> routines(ir::DType dtype, const Options&... options) {
    static_assert(sizeof...(options) <= 1 && ((sizeof(Options) <= sizeof(uint64_t)) && ...));
    static_assert((std::has_unique_object_representations_v<Options> && ...));
    uint64_t variant = 0;
    (std::memcpy(&variant, &options, sizeof(options)), ...);
    std::shared_ptr<const RoutineKernels>& known = routines_[{typeid(Kernels), dtype, variant}];
    if (!known) {
      const auto made = std::make_shared<Kernels>(options...);
      RoutineEmitter emitter = emitter_for(dtype, Kernels::kServesPacking);
      made->emit(emitter);
      const Module module = link(emitter, variant);
      emitter.bind(module);
      static_cast<RoutineKernels&>(*made) = {emitter.lanes, module.code};
      known = made;
    }
    return std::static_pointer_cast<const Kernels>(known);
  }

 protected:
  virtual RoutineEmitter emitter_for(ir::DType dtype, bool serves_packing) = 0;
  // `variant` tells apart the sets of functions that have the same names.
  virtual Module link(const RoutineEmitter& emitter, uint64_t variant) = 0;
  void forget_routines() { routines_.clear(); }

 private:
  std::map<std::tuple<std::type_index, ir::DType, uint64_t>, std::shared_ptr<const RoutineKernels>>
      routines_;
};

}  // namespace tarry::cpu
