#include "compiled/instance.h"

#include <cstring>
#include <random>

#include "compiled/arguments.h"

namespace tarry::compiled {
namespace {

using runtime::BufferRef;

BufferRef borrow(const TensorView& x) {
  return std::make_shared<runtime::BorrowedBuffer>(x.data, x.type.bytes());
}

void check_outputs(const Manifest& manifest, const Plan& plan,
                   std::span<const TensorView> outputs) {
  check_output_count(manifest, outputs.size());
  const auto describe = [](const ir::Type& type) {
    return concat(numpy_name(type.dtype), " of shape [", join(type.shape, ", "), ']');
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].type == plan.outputs[i].type) continue;
    throw Error(Error::Argument, "The output '", manifest.results[i].name, "' is ",
                describe(outputs[i].type), ", but expected ", describe(plan.outputs[i].type));
  }
}

}  // namespace

class Instance::Turn {
 public:
  explicit Turn(Instance& instance) : is_in_use_(instance.is_in_use_) {
    if (is_in_use_.exchange(true))
      throw Error(Error::Argument, "The instance is running already: each thread needs its own");
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { is_in_use_ = false; }

 private:
  std::atomic<bool>& is_in_use_;
};

Instance::Instance(std::shared_ptr<const Model> model)
    : model_(std::move(model)), arrays_(model_->arrays()) {
  std::random_device entropy;
  seed(std::uniform_int_distribution<uint64_t>()(entropy));
}

void Instance::seed(uint64_t seed) {
  const Turn turn(*this);
  generator_ = ir::philox::start_of(seed);
}

void Instance::reset() {
  const Turn turn(*this);
  arrays_ = model_->arrays();
}

void Instance::run(std::span<const TensorView> arguments, std::span<const TensorView> outputs) {
  const Turn turn(*this);
  const std::shared_ptr<const Model::Prepared> prepared = model_->prepare(arguments);
  const Plan& plan = prepared->plan;
  check_outputs(model_->manifest(), plan, outputs);
  check_memory(model_->manifest(), arguments, outputs);
  // A missing function is found before any other has had its effect.
  for (const CustomCall& call : plan.calls) model_->custom_ops.find(call);

  std::vector<BufferRef> homes(plan.results.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int result = plan.outputs[i].result;
    const auto is_same = [&](const Plan::Update& x) {
      return plan.results[x.result] == plan.results[result];
    };
    if (result >= 0 && std::ranges::none_of(plan.updates, is_same))
      homes[result] = borrow(outputs[i]);
  }
  // Allocated now, since nothing may fail once the program has changed its inputs.
  std::vector<BufferRef> spares;
  for (const size_t bytes : prepared->moved_bytes)
    spares.push_back(bytes > 0 ? runtime::allocate(bytes) : nullptr);
  std::vector<BufferRef> inputs(plan.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Source& source = plan.inputs[i];
    if (source.is_argument) inputs[i] = borrow(arguments[source.index]);
  }
  // The program updates a buffer in place only if it is that buffer's one owner.
  const auto exchange_arrays = [&] {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!plan.inputs[i].is_argument) std::swap(inputs[i], arrays_[plan.inputs[i].index]);
    }
  };
  const std::array<runtime::RuntimeScalar, 2> scalars{generator_.key,
                                                      static_cast<int64_t>(generator_.counter)};
  std::vector<BufferRef> results;
  exchange_arrays();
  try {
    results =
        prepared->program->run({.inputs = inputs, .runtime_scalars = scalars, .outputs = homes});
  } catch (const runtime::CheckFailed& failed) {
    exchange_arrays();
    const auto op = std::ranges::find(plan.checked_ops, failed.origin, &Plan::CheckedOp::origin);
    throw Error(Error::Check, op != plan.checked_ops.end() ? op->description : "An op",
                " was given an index or a value that is out of range");
  } catch (...) {
    exchange_arrays();
    throw;
  }
  exchange_arrays();
  generator_.counter += plan.draws;

  const auto copy = [](const BufferRef& value, std::byte* to) {
    if (value->data() != to) std::memcpy(to, value->data(), value->size());
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (plan.outputs[i].result >= 0) copy(results[plan.outputs[i].result], outputs[i].data);
  }
  for (size_t i = 0; i < spares.size(); ++i) {
    if (spares[i])
      copy(std::exchange(results[plan.updates[i].result], spares[i]), spares[i]->data());
  }
  for (const auto& [target, result] : plan.updates) {
    if (target.is_argument) {
      copy(results[result], arguments[target.index].data);
    } else {
      arrays_[target.index] = results[result];
    }
  }
}

}  // namespace tarry::compiled
