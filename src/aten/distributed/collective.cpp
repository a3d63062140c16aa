#include "aten/distributed/collective.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/functional.h>

#include <mutex>
#include <thread>

#include "aten/device/device.h"
#include "aten/device/host.h"
#include "ir/hash.h"
#include "ir/text.h"
#include "runtime/lru.h"
#include "runtime/metrics.h"
#include "trace/debug/describe.h"
#include "trace/tape/collective.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

constexpr size_t kMaxSignatures = 4096;

// Collectives run in the order of their calls, so two counts tell whether any is pending. Those
// that a failure dropped count as finished after the next `finish_collectives`.
std::atomic<int64_t> recorded = 0;
std::atomic<int64_t> finished = 0;
std::atomic<int> last_device = 0;
std::atomic<std::thread::id> last_thread;

void raise_to(std::atomic<int64_t>& count, int64_t least) {
  int64_t now = count;
  while (now < least && !count.compare_exchange_weak(now, least)) {
  }
}

Meta contiguous_meta(const at::Tensor& tensor) {
  ir::Dims sizes = tensor.sizes().vec();
  return {tensor.scalar_type(), sizes, ir::row_major_strides(sizes)};
}

at::Tensor plain(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous();
}

class CollectiveSignature final : public trace::Collective {
 public:
  CollectiveSignature(const aten::Collective& call, std::string_view description)
      : settings_(call.settings), action_(call.action) {
    op_name = call.name;
    op_id = hash_bytes(op_name);
    fingerprint = hash_bytes(description);
    for (const at::Tensor& input : call.inputs)
      operands.push_back(
          {inputs_.emplace_back(contiguous_meta(input)).type(), true, call.in_place});
    for (const at::Tensor& output : call.outputs)
      results.push_back(outputs_.emplace_back(contiguous_meta(output)).type());
  }

  void call(std::span<std::byte* const> storages, const runtime::RuntimeScalar* runtime_scalars,
            std::span<runtime::BufferRef> out) const override {
    static runtime::Metric& time = runtime::metric("CollectiveTime");
    const runtime::Stopwatch stopwatch;
    const HostScope scope;
    Tensors inputs;
    Tensors outputs;
    for (size_t i = 0; i < inputs_.size(); ++i)
      inputs.push_back(
          borrow(storages[i] + runtime_scalars[i] * operands[i].type.element_bytes, inputs_[i]));
    for (size_t i = 0; i < outputs_.size(); ++i) {
      out[i] = runtime::allocate(results[i].span_bytes());
      outputs.push_back(borrow(out[i]->data(), outputs_[i]));
    }
    try {
      action_(inputs, outputs);
    } catch (const c10::Error& error) {
      throw std::runtime_error(concat(op_name, " failed: ", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      throw std::runtime_error(concat(op_name, " failed: ", error.what()));
    }
    ++finished;
    time.add(stopwatch.nanoseconds());
  }

  [[noreturn]] void rethrow(const std::exception_ptr& error,
                            const std::string& note) const override {
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& raised) {
      throw std::runtime_error(concat(raised.what(), " (", note, ')'));
    }
  }

  std::vector<std::string> settings(const runtime::RuntimeScalar*) const override {
    return settings_;
  }

 private:
  std::vector<std::string> settings_;
  decltype(aten::Collective::action) action_;
  std::vector<Meta> inputs_;
  std::vector<Meta> outputs_;
};

trace::SignatureRef signature_of(const Collective& call) {
  static auto* const known = new runtime::Lru<std::string, trace::SignatureRef>(kMaxSignatures);
  static std::mutex mutex;
  std::string description = concat(call.name, ' ', join(call.settings, " "));
  for (const Tensors* tensors : {&call.inputs, &call.outputs}) {
    description += ';';
    for (const at::Tensor& tensor : *tensors)
      description += trace::describe(contiguous_meta(tensor).type());
  }
  const std::string key = concat(call.group, description);
  const std::scoped_lock lock(mutex);
  if (const trace::SignatureRef* signature = known->find(key)) return *signature;
  return known->insert(key, std::make_shared<CollectiveSignature>(call, description));
}

// Outputs are new tensors, because the caller's may be strided or share a storage.
Tensors record(const Collective& call, const Tensors& inputs, int device) {
  if (trace::DryRun::current() != nullptr)
    throw trace::CaptureRefused(call.name + " cannot be captured");
  // Each thread has a tape for each device, and only one tape has an order.
  if (last_device != device || last_thread != std::this_thread::get_id()) finish_collectives();
  last_device = device;
  last_thread = std::this_thread::get_id();
  const OnDevice guard(device);
  std::vector<trace::LazyStorage*> storages;
  std::vector<runtime::RuntimeScalar> runtime_scalars;
  for (const at::Tensor& input : inputs) {
    storages.push_back(&lazy_storage(input));
    runtime_scalars.push_back(input.numel() == 0 ? 0 : input.storage_offset());
  }
  Tensors outputs;
  for (const at::Tensor& output : call.outputs)
    storages.push_back(
        &lazy_storage(outputs.emplace_back(empty_on_device(contiguous_meta(output)))));
  ++runtime::counter(call.name);
  tracer().record(
      {signature_of(call), storages, runtime_scalars, tracer().frontend().current_site()});
  ++recorded;
  return outputs;
}

}  // namespace

void communicate(Collective call) {
  const at::AutoDispatchBelowADInplaceOrView unseen_by_autograd;
  const c10::Device device = (call.inputs.empty() ? call.outputs : call.inputs).at(0).device();
  for (const Tensors* tensors : {&call.inputs, &call.outputs}) {
    for (const at::Tensor& tensor : *tensors) {
      TORCH_CHECK(tensor.device() == device, call.name, " takes tensors of one device, but got ",
                  device, " and ", tensor.device());
    }
  }
  Tensors inputs = c10::fmap(call.inputs, plain);
  Tensors outputs;
  if (device.is_cpu()) {
    finish_collectives();
    outputs = c10::fmap(call.outputs, plain);
    call.action(inputs, outputs);
  } else {
    outputs = record(call, inputs, device.index());
  }
  if (call.in_place) call.inputs[0].copy_(inputs[0]);
  for (size_t i = 0; i < outputs.size(); ++i) call.outputs[i].copy_(outputs[i]);
}

void finish_collectives() {
  const int64_t count = recorded;
  if (finished >= count) return;
  tracer().flush();
  tracer().finish_all_threads();
  tracer().wait();
  raise_to(finished, count);
}

void raise_failed_collective() { tracer().wait(); }

}  // namespace tarry::aten
