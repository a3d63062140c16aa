// A custom op in a compiled model, and the functions that the host program registers for them.
#pragma once

#include <map>
#include <mutex>

#include "runtime/backend.h"

namespace tarry::compiled {

// Row-major memory of the host program's, or of ours.
struct TensorView {
  ir::Type type;
  std::byte* data = nullptr;
};

struct CustomCall {
  struct Tensor {
    ir::DType dtype = ir::DType::F32;
    ir::Strided layout;  // in its storage
    bool is_written = false;
  };

  int origin = 0;
  std::string op;     // like `mylib::scale`
  std::string place;  // like `model.py:12`
  std::vector<runtime::NamedArgument> arguments;
  std::vector<Tensor> operands;
  std::vector<Tensor> results;
};

class CustomOps {
 public:
  struct Argument {
    const runtime::NamedArgument& declared;
    std::optional<TensorView> tensor;  // a tensor, a number or a list of numbers
    bool is_written = false;
  };
  // Returns why it failed, if it did.
  using Function = std::function<std::optional<std::string>(std::span<const Argument> arguments,
                                                            std::span<const TensorView> results)>;

  // With PyTorch's assertions and `print`.
  CustomOps();

  void add(const std::string& op, Function function);
  // Throws if there is none.
  Function find(const CustomCall& call) const;
  // What a program's host call calls. This object must outlast it.
  std::shared_ptr<const runtime::HostOp> bind(CustomCall call) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, Function> functions_;
};

}  // namespace tarry::compiled
