#include "aten/device/autograd_threads.h"

#include <torch/csrc/autograd/engine.h>

#include <thread>

#include "aten/device/device.h"

namespace tarry::aten {
namespace {

using torch::autograd::Engine;

std::atomic<bool> counted = false;

// Only names a protected member.
struct OpenEngine : Engine {
  using Engine::device_ready_queues_;
};

}  // namespace

bool autograd_has_counted_devices() { return counted; }

void let_autograd_count_devices() {
  if (counted || !c10::is_privateuse1_backend_registered()) return;
  try {
    Engine::get_default_engine().initialize_device_threads_pool();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // This is a forked child of a process with another device's threads, where it has counted.
  }
  counted = true;
}

void start_autograd_threads() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Engine& autograd = Engine::get_default_engine();
  auto& queues = autograd.*&OpenEngine::device_ready_queues_;
  for (int device = static_cast<int>(queues.size()); device < tracer().device_count(); ++device) {
    queues.push_back(std::make_shared<torch::autograd::ReadyQueue>());
    std::thread(&Engine::thread_init, &autograd, device, queues.back(), true).detach();
  }
}

}  // namespace tarry::aten
