// Prints the LLVM IR of each row of the kernel table that a target can run, for kernel_code.py.
// Each module follows a line with the row's name, mr and nr in vectors, and whether it scales
// groups.
#include <iostream>

#include "cpu/ops/gemm/micro_kernels.h"

int main(int argc, char** argv) {
  using namespace tarry;
  using namespace tarry::cpu;
  const NamedTarget* const named = argc == 2 ? find_target(argv[1]) : nullptr;
  if (named == nullptr) return 1;
  const Target target = named->target();
  for (size_t row = 0; row < gemm::kernel_table().size(); ++row) {
    const gemm::KernelDescriptor& kernel = gemm::kernel_table()[row];
    if (!kernel.runs_on(target)) continue;
    const auto print = [&](bool scales_groups, bool is_indexed) {
      RoutineEmitter e(kernel.a == ir::DType::F64 ? kernel.a : ir::DType::F32, target);
      gemm::MicroKernels({static_cast<uint8_t>(row), static_cast<uint8_t>(kernel.vectors(target)),
                          scales_groups, is_indexed})
          .emit(e);
      std::cout << ";; " << kernel.name << ' ' << kernel.mr << ' ' << kernel.vectors(target) << ' '
                << scales_groups << '\n'
                << e.module();
    };
    print(false, false);
    if (kernel.can_scale_groups) print(true, false);
    if (kernel.takes_any_shape()) print(false, true);
  }
}
