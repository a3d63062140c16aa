// tarry.h for C++17: it frees what it makes, and throws tarry::Error.
#ifndef TARRY_TARRY_HPP
#define TARRY_TARRY_HPP

#include <algorithm>
#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "tarry.h"

namespace tarry {

class Error : public std::runtime_error {
 public:
  Error(tarry_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  tarry_status status;
};

namespace detail {

inline void check(tarry_status status) {
  if (status != TARRY_OK) throw Error(status, tarry_last_error());
}

template <class T>
constexpr tarry_dtype dtype_of() {
  static_assert(
      std::is_arithmetic_v<T> && (std::is_signed_v<T> || sizeof(T) == 1) && sizeof(T) <= 8,
      "no dtype has this type");
  if (std::is_same_v<T, bool>) return TARRY_BOOL;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? TARRY_FLOAT32 : TARRY_FLOAT64;
  if (sizeof(T) == 1) return std::is_signed_v<T> ? TARRY_INT8 : TARRY_UINT8;
  return sizeof(T) == 2 ? TARRY_INT16 : sizeof(T) == 4 ? TARRY_INT32 : TARRY_INT64;
}

}  // namespace detail

// A view of the caller's memory, or memory of its own that its copies share.
class Tensor {
 public:
  Tensor(const tarry_tensor& view) : view_(view) {}
  Tensor(void* data, tarry_dtype dtype, const std::vector<int64_t>& shape)
      : view_{data, dtype, static_cast<int32_t>(shape.size()), {}} {
    if (shape.size() > TARRY_MAX_RANK)
      throw Error(TARRY_ERROR_ARGUMENT, "A tensor has too many dimensions");
    std::copy(shape.begin(), shape.end(), view_.shape);
  }
  template <class T>
  Tensor(T* data, const std::vector<int64_t>& shape) : Tensor(data, detail::dtype_of<T>(), shape) {}

  // Uninitialised.
  static Tensor allocate(tarry_dtype dtype, const std::vector<int64_t>& shape) {
    constexpr std::align_val_t kAlignment{64};
    Tensor tensor(nullptr, dtype, shape);
    tensor.view_.data = operator new(tensor.bytes(), kAlignment);
    tensor.memory_.reset(tensor.view_.data, [](void* data) { operator delete(data, kAlignment); });
    return tensor;
  }

  tarry_dtype dtype() const { return view_.dtype; }
  std::vector<int64_t> shape() const { return {view_.shape, view_.shape + view_.rank}; }
  size_t size() const {
    size_t count = 1;
    for (int d = 0; d < view_.rank; ++d) count *= static_cast<size_t>(view_.shape[d]);
    return count;
  }
  size_t bytes() const { return size() * tarry_dtype_size(dtype()); }
  template <class T = void>
  T* data() const {
    if constexpr (!std::is_void_v<T>) {
      if (dtype() != detail::dtype_of<std::remove_const_t<T>>())
        throw Error(TARRY_ERROR_ARGUMENT, "The tensor has another dtype");
    }
    return static_cast<T*>(view_.data);
  }
  operator const tarry_tensor&() const { return view_; }

 private:
  tarry_tensor view_;
  std::shared_ptr<void> memory_;
};

// Its copies share the model.
class Model {
 public:
  // What it throws fails the run.
  using CustomOp = std::function<void(const std::vector<tarry_argument>& arguments,
                                      const std::vector<Tensor>& results)>;

  explicit Model(const std::string& path, int threads = 0) : shared_(std::make_shared<Shared>()) {
    detail::check(tarry_model_load(path.c_str(), threads, &shared_->model));
  }

  tarry_model* get() const { return shared_->model; }
  std::string target() const { return tarry_model_target(get()); }
  std::vector<tarry_tensor_info> inputs() const { return list(tarry_model_input); }
  std::vector<tarry_tensor_info> outputs() const { return list(tarry_model_output); }

  std::vector<Tensor> allocate_outputs(const std::vector<Tensor>& inputs) const {
    const std::vector<tarry_tensor> given(inputs.begin(), inputs.end());
    std::vector<tarry_tensor> shapes(tarry_model_output_count(get()));
    detail::check(
        tarry_model_output_shapes(get(), given.data(), given.size(), shapes.data(), shapes.size()));
    std::vector<Tensor> made;
    for (const Tensor x : shapes) made.push_back(Tensor::allocate(x.dtype(), x.shape()));
    return made;
  }

  // One thread at a time may call this.
  void register_op(const std::string& op, CustomOp function) {
    CustomOp& kept = shared_->functions.emplace_back(std::move(function));
    detail::check(tarry_model_register(get(), op.c_str(), call, &kept));
  }

 private:
  struct Shared {
    ~Shared() { tarry_model_free(model); }
    tarry_model* model = nullptr;
    std::list<CustomOp> functions;
  };

  std::vector<tarry_tensor_info> list(const tarry_tensor_info* (*at)(const tarry_model*,
                                                                     size_t)) const {
    std::vector<tarry_tensor_info> all;
    while (const tarry_tensor_info* const next = at(get(), all.size())) all.push_back(*next);
    return all;
  }

  static const char* call(void* function, const tarry_argument* arguments, size_t argument_count,
                          const tarry_tensor* results, size_t result_count) {
    thread_local std::string message;
    try {
      (*static_cast<CustomOp*>(function))({arguments, arguments + argument_count},
                                          {results, results + result_count});
      return nullptr;
    } catch (const std::exception& error) {
      return (message = error.what()).c_str();
    } catch (...) {
      return "it threw an exception";
    }
  }

  std::shared_ptr<Shared> shared_;
};

class Instance {
 public:
  explicit Instance(Model model)
      : model_(std::move(model)), instance_(nullptr, tarry_instance_free) {
    tarry_instance* made = nullptr;
    detail::check(tarry_instance_create(model_.get(), &made));
    instance_.reset(made);
  }

  tarry_instance* get() const { return instance_.get(); }
  void seed(uint64_t seed) { detail::check(tarry_instance_seed(get(), seed)); }
  void reset() { detail::check(tarry_instance_reset(get())); }

  void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
    const std::vector<tarry_tensor> in(inputs.begin(), inputs.end());
    const std::vector<tarry_tensor> out(outputs.begin(), outputs.end());
    detail::check(tarry_run(get(), in.data(), in.size(), out.data(), out.size()));
  }
  std::vector<Tensor> run(const std::vector<Tensor>& inputs) {
    std::vector<Tensor> outputs = model_.allocate_outputs(inputs);
    run(inputs, outputs);
    return outputs;
  }

 private:
  Model model_;
  std::unique_ptr<tarry_instance, void (*)(tarry_instance*)> instance_;
};

}  // namespace tarry

#endif
