#include "aten/device.h"

#include <ATen/record_function.h>
#include <pthread.h>

#include "aten/library.h"
#include "cpu/engine.h"

namespace tarry::aten {
namespace {

class TorchProfiler final : public trace::Profiler {
 public:
  bool is_active() const override { return at::hasCallbacks(); }

  void scope(const std::string& name, const std::function<void()>& body) const override {
    at::RecordFunction range(at::RecordScope::USER_SCOPE);
    if (range.isActive()) range.before(name);
    body();
  }
};

// Never destroyed: tensors and threads may use it while the process exits.
trace::Tracer* the_tracer = nullptr;

}  // namespace

void check_index(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "There is no device ", device, ": the only one is xla:0");
}

void install(trace::Frontend& frontend, cpu::Jit& jit) {
  TORCH_CHECK(the_tracer == nullptr, "Tarry is already installed in this process");
  the_tracer = new trace::Tracer(frontend, *new cpu::Engine({jit, threads(), library()}),
                                 *new TorchProfiler);
  pthread_atfork(nullptr, nullptr, [] { the_tracer->disown(); });
  register_hooks();
  register_storage();
  register_transfers();
  register_random();
  register_composites();
  register_foreach();
  register_recorder();
}

trace::Tracer& tracer() { return *the_tracer; }

}  // namespace tarry::aten
