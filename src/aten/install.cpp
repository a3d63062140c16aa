#include "aten/install.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/env.h>

#include "aten/fused/cached_attention.h"
#include "aten/fused/foreach.h"
#include "aten/fused/grid_sampling.h"
#include "aten/fused/mark_least.h"
#include "aten/fused/packed_sequences.h"
#include "aten/fused/recurrent.h"
#include "aten/fused/recurrent_steps.h"
#include "aten/fused/transformer_layers.h"
#include "aten/lowerings/families.h"
#include "aten/record/memory_readers.h"
#include "aten/record/recorder.h"
#include "runtime/cgroup.h"
#include "runtime/out_of_memory.h"

namespace tarry::aten {
namespace {

// PyTorch calls no op on a device type that has no guard, so stand-ins need one. It counts no
// devices, because autograd would start a thread for each.
class StandInGuard final : public c10::impl::NoOpDeviceGuardImpl<kDeviceType> {
 public:
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }
  c10::Device getDevice() const override { return device_at(0); }
  c10::Device exchangeDevice(c10::Device) const override { return device_at(0); }
};

struct OutOfMemoryError : c10::OutOfMemoryError, runtime::OutOfMemory {
  using c10::OutOfMemoryError::OutOfMemoryError;
};

// PyTorch's default is a thread for each of the machine's cores. Under a smaller quota they would
// spend it spinning, and all be stopped until the next period. A count that the user chose stays.
void fit_threads_to_the_cgroup() {
  const std::optional<int> cores = runtime::Cgroup::of_this_process().cores();
  if (!cores || c10::utils::has_env("OMP_NUM_THREADS") || c10::utils::has_env("MKL_NUM_THREADS"))
    return;
  const int threads = at::get_num_threads();
  if (threads > *cores && threads == at::intraop_default_num_threads()) at::set_num_threads(*cores);
}

const Setup* engine_setup = nullptr;

}  // namespace

void start_engine(trace::Frontend& frontend, cpu::Jit& jit, runtime::DiskCache& disk) {
  TORCH_CHECK(engine_setup == nullptr, "Tarry's engine has already started in this process");
  engine_setup = new Setup{frontend, jit, disk, nullptr, 1, false};
  runtime::set_out_of_memory_thrower(
      [](const std::string& message) { throw OutOfMemoryError(message); });
  fit_threads_to_the_cgroup();
  create_device(*engine_setup);
  c10::impl::registerDeviceGuard(kDeviceType, new StandInGuard);
  register_storage();
  register_transfers();
  register_random();
  register_composites();
  register_sparse();
  register_transformer_layers();
  register_packed_sequences();
  register_grid_sampling();
  recurrent::define_ops();
  define_cached_attention();
  define_mark_least();
  register_foreach();
  register_lowerings();
  register_recorder();
}

void install_device(runtime::Backend* backend, int device_count, bool asynchronous) {
  TORCH_CHECK(engine_setup != nullptr, "Tarry's engine has not started");
  const Setup& engine = *engine_setup;
  create_device({engine.frontend, engine.jit, engine.disk, backend, device_count, asynchronous});
  register_hooks();
  register_autocast();
  // XLA compiles PyTorch's composites twice as quickly.
  if (backend == nullptr) {
    register_recurrent();
  } else {
    register_readers_of_batch_sizes();
  }
}

}  // namespace tarry::aten
