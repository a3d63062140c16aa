#include "aten/distributed/collective.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/functional.h>

#include <cstring>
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

thread_local bool stays_on_host = false;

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

std::optional<ir::Graph> fragment_of(const Collective& call) {
  if (!call.lowering) return {};
  const at::Tensor& input = call.inputs.at(0);
  const std::optional<ir::DType> dtype = to_ir(input.scalar_type());
  if (!dtype || input.numel() == 0) return {};
  ir::Builder builder;
  const ir::Expr x(builder, builder.add(ir::Prim::Input, {}, {*dtype, input.sizes().vec()}, {0}));
  const ir::Expr all = call.lowering(x.reshape({x.numel()}));
  ir::ValueIds outputs;
  int64_t start = 0;
  for (const at::Tensor& output : call.in_place ? call.inputs : call.outputs) {
    outputs.push_back(all.narrow(0, start, output.numel()).reshape(output.sizes().vec()).id());
    start += output.numel();
  }
  return std::move(builder).finish(outputs);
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
    fragment = fragment_of(call);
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
      const bool needs_the_device = fragment && fragment->token != ir::kNoValue;
      needs_the_device ? run_on_the_device(*fragment, inputs[0], outputs)
                       : action_(inputs, outputs);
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
  // For a tape that runs op by op. The other ranks' devices may be waiting for this one's.
  void run_on_the_device(const ir::Graph& graph, const at::Tensor& input,
                         const Tensors& outputs) const {
    const Tensors written = operands[0].written ? Tensors{input} : outputs;
    std::vector<bool> is_written(1 + outputs.size(), true);
    is_written[0] = operands[0].written;
    std::call_once(compiling_, [&] {
      alone_ = tracer().runner().device_backend().compile(graph, is_written, {});
    });
    std::vector<runtime::BufferRef> buffers(is_written.size());
    buffers[0] = runtime::copy_of(static_cast<const std::byte*>(input.data_ptr()), input.nbytes());
    buffers = alone_->run({buffers});
    for (size_t i = 0; i < written.size(); ++i)
      std::memcpy(written[i].data_ptr(), runtime::on_host(buffers[i])->data(), written[i].nbytes());
  }

  mutable std::once_flag compiling_;
  mutable std::shared_ptr<const runtime::Executable> alone_;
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
  const std::string key = concat(call.group, call.lowering ? " on devices " : " ", description);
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

void keep_collectives_on_host(bool keeps) { stays_on_host = keeps; }

void communicate(Collective call) {
  if (stays_on_host) call.lowering = nullptr;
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
