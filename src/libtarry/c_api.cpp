// The functions of tarry.h. No exception leaves one.
#include <algorithm>

#include "compiled/arguments.h"
#include "compiled/instance.h"
#include "libtarry/include/tarry/tarry.h"
#include "runtime/out_of_memory.h"

using namespace tarry;
using namespace tarry::compiled;

struct tarry_model {
  std::shared_ptr<Model> model;
  std::vector<tarry_tensor_info> inputs;
  std::vector<tarry_tensor_info> outputs;
};

struct tarry_instance {
  Instance instance;
};

namespace {

static_assert(TARRY_MAX_RANK == kMaxRank && TARRY_FLOAT64 == static_cast<int>(ir::DType::F64));
static_assert(TARRY_ERROR_FILE + int{Error::CustomOp} == TARRY_ERROR_CUSTOM_OP);

thread_local std::string last_message;
thread_local const char* last_error = "";

tarry_status fail(tarry_status status, const char* message) noexcept {
  try {
    last_error = (last_message = message).c_str();
  } catch (const std::bad_alloc&) {
    last_error = "Out of memory";
  }
  return status;
}

template <class Body>
tarry_status attempt(const Body& body) noexcept {
  try {
    body();
    return TARRY_OK;
  } catch (const Error& error) {
    return fail(static_cast<tarry_status>(TARRY_ERROR_FILE + int{error.cause}), error.what());
  } catch (const std::bad_alloc&) {
    return fail(TARRY_ERROR_MEMORY, "Out of memory");
  } catch (const std::exception& error) {
    const bool is_memory = dynamic_cast<const runtime::OutOfMemory*>(&error) != nullptr;
    return fail(is_memory ? TARRY_ERROR_MEMORY : TARRY_ERROR_INTERNAL, error.what());
  } catch (...) {
    return fail(TARRY_ERROR_CUSTOM_OP, "A custom op's function threw an exception");
  }
}

template <class T>
T& required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw Error(Error::Argument, "The argument `", name, "` is null");
  return *pointer;
}

bool is_known(tarry_dtype dtype) { return dtype >= TARRY_BOOL && dtype <= TARRY_FLOAT64; }

std::vector<TensorView> views_of(const tarry_tensor* tensors, size_t count, std::string_view kind) {
  if (count > 0) required(tensors, concat(kind, 's'));
  std::vector<TensorView> views;
  for (const tarry_tensor& x : std::span(tensors, count)) {
    if (!is_known(x.dtype) || x.rank < 0 || x.rank > TARRY_MAX_RANK) {
      throw Error(Error::Argument, "The dtype and rank of ", kind, ' ', views.size(), " are ",
                  x.dtype, " and ", x.rank, ", which no tensor has");
    }
    views.push_back({{static_cast<ir::DType>(x.dtype), {x.shape, x.shape + x.rank}},
                     static_cast<std::byte*>(x.data)});
  }
  return views;
}

tarry_tensor tensor_of(const TensorView& view) {
  tarry_tensor x{view.data, static_cast<tarry_dtype>(view.type.dtype), view.type.rank()};
  std::ranges::copy(view.type.shape, x.shape);
  return x;
}

tarry_tensor_info info_of(const Parameter& parameter, const Manifest& manifest) {
  tarry_tensor_info info{.name = parameter.name.c_str(),
                         .dtype = static_cast<tarry_dtype>(parameter.dtype),
                         .rank = static_cast<int32_t>(parameter.shape.size()),
                         .is_written = parameter.is_written};
  for (int d = 0; d < info.rank; ++d) {
    const Dimension& x = parameter.shape[d];
    info.shape[d] = x.is_dynamic() ? -1 : x.offset;
    std::tie(info.least[d], info.most[d]) = range_of(x, manifest);
  }
  return info;
}

tarry_tensor_info info_of(const Result& result) {
  tarry_tensor_info info{result.name.c_str(), static_cast<tarry_dtype>(result.dtype),
                         static_cast<int32_t>(result.shape.size())};
  for (int d = 0; d < info.rank; ++d) {
    info.shape[d] = result.shape[d];
    info.least[d] = std::max<int64_t>(result.shape[d], 0);
    info.most[d] = result.shape[d] < 0 ? INT64_MAX : result.shape[d];
  }
  return info;
}

CustomOps::Function calling(tarry_custom_op function, void* context) {
  return [=](std::span<const CustomOps::Argument> given, std::span<const TensorView> views) {
    std::vector<tarry_tensor> tensors(given.size());
    std::vector<tarry_argument> arguments;
    for (size_t i = 0; i < given.size(); ++i) {
      const auto& [declared, tensor, is_written] = given[i];
      if (tensor) tensors[i] = tensor_of(*tensor);
      arguments.push_back({declared.name.c_str(), tensor ? &tensors[i] : nullptr,
                           declared.text ? declared.text->c_str() : nullptr, is_written});
    }
    std::vector<tarry_tensor> results;
    std::ranges::transform(views, std::back_inserter(results), tensor_of);
    const char* const failure =
        function(context, arguments.data(), arguments.size(), results.data(), results.size());
    return failure != nullptr ? std::optional<std::string>(failure) : std::nullopt;
  };
}

}  // namespace

const char* tarry_last_error() { return last_error; }

const char* tarry_dtype_name(tarry_dtype dtype) {
  return is_known(dtype) ? numpy_name(static_cast<ir::DType>(dtype)) : nullptr;
}

size_t tarry_dtype_size(tarry_dtype dtype) {
  return is_known(dtype) ? size_of(static_cast<ir::DType>(dtype)) : 0;
}

tarry_status tarry_model_load(const char* path, int threads, tarry_model** model) {
  return attempt([&] {
    required(model, "model") = nullptr;
    auto loaded = std::make_unique<tarry_model>();
    try {
      loaded->model = std::make_shared<Model>(&required(path, "path"), threads);
    } catch (const Error& error) {
      if (path == nullptr) throw;
      throw Error(error.cause, path, " cannot be loaded: ", error.what());
    }
    const Manifest& manifest = loaded->model->manifest();
    for (const Parameter& parameter : manifest.parameters)
      loaded->inputs.push_back(info_of(parameter, manifest));
    for (const Result& result : manifest.results) loaded->outputs.push_back(info_of(result));
    *model = loaded.release();
  });
}

void tarry_model_free(tarry_model* model) { delete model; }

const char* tarry_model_target(const tarry_model* model) {
  return model != nullptr ? model->model->build().target.c_str() : nullptr;
}

size_t tarry_model_input_count(const tarry_model* model) {
  return model != nullptr ? model->inputs.size() : 0;
}

size_t tarry_model_output_count(const tarry_model* model) {
  return model != nullptr ? model->outputs.size() : 0;
}

const tarry_tensor_info* tarry_model_input(const tarry_model* model, size_t index) {
  return index < tarry_model_input_count(model) ? &model->inputs[index] : nullptr;
}

const tarry_tensor_info* tarry_model_output(const tarry_model* model, size_t index) {
  return index < tarry_model_output_count(model) ? &model->outputs[index] : nullptr;
}

tarry_status tarry_model_output_shapes(const tarry_model* model, const tarry_tensor* inputs,
                                       size_t input_count, tarry_tensor* outputs,
                                       size_t output_count) {
  return attempt([&] {
    const auto prepared =
        required(model, "model").model->prepare(views_of(inputs, input_count, "input"));
    check_output_count(model->model->manifest(), output_count);
    for (size_t i = 0; i < output_count; ++i) {
      tarry_tensor& output = (&required(outputs, "outputs"))[i];
      output = tensor_of({prepared->plan.outputs[i].type, static_cast<std::byte*>(output.data)});
    }
  });
}

tarry_status tarry_model_register(tarry_model* model, const char* op, tarry_custom_op function,
                                  void* context) {
  return attempt([&] {
    required(model, "model")
        .model->custom_ops.add(&required(op, "op"),
                               calling(required(function, "function"), context));
  });
}

tarry_status tarry_instance_create(const tarry_model* model, tarry_instance** instance) {
  return attempt([&] {
    required(instance, "instance") = nullptr;
    *instance = new tarry_instance{Instance(required(model, "model").model)};
  });
}

void tarry_instance_free(tarry_instance* instance) { delete instance; }

tarry_status tarry_instance_seed(tarry_instance* instance, uint64_t seed) {
  return attempt([&] { required(instance, "instance").instance.seed(seed); });
}

tarry_status tarry_instance_reset(tarry_instance* instance) {
  return attempt([&] { required(instance, "instance").instance.reset(); });
}

tarry_status tarry_run(tarry_instance* instance, const tarry_tensor* inputs, size_t input_count,
                       const tarry_tensor* outputs, size_t output_count) {
  return attempt([&] {
    required(instance, "instance")
        .instance.run(views_of(inputs, input_count, "input"),
                      views_of(outputs, output_count, "output"));
  });
}
