#include "aten/device/device.h"

#include <ATen/record_function.h>
#include <pthread.h>

#include "aten/device/library.h"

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
cpu::Engine* the_engine = nullptr;

}  // namespace

void create_device(const Setup& setup) {
  if (the_engine == nullptr) {
    the_engine = new cpu::Engine({setup.jit, threads(), library()}, setup.disk);
    pthread_atfork(nullptr, nullptr, [] { the_tracer->disown(); });
  }
  // A tracer that only served compiled functions of CPU tensors may still be running one, so it
  // is left as it is.
  runtime::Backend& backend = setup.backend != nullptr ? *setup.backend : *the_engine;
  the_tracer = new trace::Tracer(setup.frontend,
                                 {backend, *the_engine, setup.device_count, setup.asynchronous},
                                 *new TorchProfiler);
}

cpu::Engine& engine() { return *the_engine; }

trace::Tracer& tracer() { return *the_tracer; }

}  // namespace tarry::aten
