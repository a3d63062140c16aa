// The state of a compiled model that its runs change: its buffers, and its random generator.
#pragma once

#include <atomic>

#include "compiled/model.h"
#include "ir/philox.h"

namespace tarry::compiled {

// One thread at a time may use it. Another that tries gets an error.
class Instance {
 public:
  explicit Instance(std::shared_ptr<const Model> model);

  const Model& model() const { return *model_; }

  // The draws are then those of the device after `torch.manual_seed`.
  void seed(uint64_t seed);
  // Gives the buffers the values that they have in the file.
  void reset();
  // If it fails, the buffers and the arguments are as they were.
  void run(std::span<const TensorView> arguments, std::span<const TensorView> outputs);

 private:
  class Turn;

  std::shared_ptr<const Model> model_;
  std::vector<runtime::BufferRef> arrays_;
  ir::philox::Start generator_;
  std::atomic<bool> is_in_use_ = false;
};

}  // namespace tarry::compiled
