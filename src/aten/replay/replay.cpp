#include "aten/replay/replay.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/host.h"
#include "aten/record/recorder.h"
#include "aten/replay/frozen.h"
#include "aten/replay/recorded_call.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

using runtime::BorrowedBuffer;
using runtime::BufferRef;

bool is_borrowed(const BufferRef& buffer) {
  return dynamic_cast<const BorrowedBuffer*>(buffer.get()) != nullptr;
}

Draws draws_of_the_cpu() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  auto* source = generator.get<at::CPUGeneratorImpl>();
  return {source->random(), static_cast<int64_t>(source->random64())};
}

// A tensor of bytes for each of the arguments' storages. They become the tape's first slots.
std::vector<at::Tensor> add_inputs(const Storages& arguments, trace::DryRun& dry_run) {
  std::vector<at::Tensor> inputs;
  for (const Storages::Storage& storage : arguments.all) {
    const at::Tensor& bytes =
        inputs.emplace_back(empty_on_device({at::kByte, {storage.bytes}, {1}}));
    dry_run.add_input(lazy_storage(bytes));
    // Some ops copy the whole of an operand's storage, and should copy only what it reaches.
    bytes.storage().set_nbytes(storage.reach);
  }
  return inputs;
}

// Tensors on the `inputs`, laid out and aliased as the arguments are.
std::vector<at::Tensor> stand_ins_for(const Storages& arguments,
                                      const std::vector<at::Tensor>& inputs) {
  std::vector<at::Tensor> stand_ins;
  stand_ins.reserve(arguments.tensors.size());
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    stand_ins.push_back(tensor_on(inputs[arguments.of[i]].storage(), Meta::of(arguments.tensors[i]),
                                  arguments.offset(i)));
  }
  return stand_ins;
}

void refuse_if_resized(const Storages& arguments, const std::vector<at::Tensor>& inputs) {
  for (size_t s = 0; s < inputs.size(); ++s) {
    if (std::cmp_not_equal(inputs[s].storage().nbytes(), arguments.all[s].reach))
      throw trace::CaptureRefused("it resizes an argument");
  }
}

// -1 if it is none of them.
int position_of(const at::Tensor& tensor, std::span<const at::Tensor> among) {
  const auto same = std::ranges::find_if(among, [&](const auto& t) { return t.is_same(tensor); });
  return same == among.end() ? -1 : static_cast<int>(same - among.begin());
}

}  // namespace

Replay::Replay(const Storages& arguments, const Trace& trace, int device,
               const std::vector<bool>& on_host)
    : device_(device) {
  // The tape must not depend on the modes that its first caller happened to be in.
  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  const OnDevice guard(std::max(device, 0));
  trace::DryRun dry_run;
  const std::vector<at::Tensor> inputs = add_inputs(arguments, dry_run);
  const std::vector<at::Tensor> stand_ins = stand_ins_for(arguments, inputs);
  for (const at::Tensor& each : stand_ins)
    inputs_.push_back({&lazy_storage(each), Meta::of(each).type(), each.storage_offset()});

  const std::vector<at::Tensor> outputs = trace(stand_ins);

  refuse_if_resized(arguments, inputs);
  describe_results(*dry_run.tape, outputs, arguments, stand_ins);
  for (size_t r = 0; r < results_.size(); ++r) results_[r].on_host = device < 0 || on_host.at(r);
  tape_ = dry_run.tape;
  draws_ = dry_run.draws;
  find_wanted_slots(inputs.size());
  find_varying_scalars(inputs.size());
}

void Replay::describe_results(trace::Tape& tape, std::span<const at::Tensor> outputs,
                              const Storages& arguments, std::span<const at::Tensor> stand_ins) {
  results_.resize(outputs.size());
  for (size_t r = 0; r < outputs.size(); ++r) {
    const at::Tensor& output = outputs[r];
    if (!output.defined()) continue;
    TORCH_CHECK(on_device(output), "A compiled graph made a tensor on ", output.device());
    Result& result = results_[r];
    result.slot = tape.slot_of(lazy_storage(output));
    result.meta = Meta::of(output);
    result.offset = output.storage_offset();
    result.repeats = position_of(output, outputs.first(r));
    // An op such as `t_` may have changed the stand-in, which is then only a view of the argument.
    const int argument = position_of(output, stand_ins);
    if (argument >= 0 && Meta::of(arguments.tensors[argument]) == result.meta)
      result.argument = argument;
  }
}

void Replay::find_wanted_slots(size_t argument_slots) {
  const std::vector<trace::Slot>& slots = tape_->slots();
  wanted_.resize(slots.size());
  for (size_t s = 0; s < argument_slots; ++s) wanted_[s] = slots[s].written;
  for (const Result& result : results_) {
    if (result.slot >= 0) wanted_[result.slot] = slots[result.slot].written;
  }
}

// An entry's runtime scalars are an offset for each operand, and then its scalars.
void Replay::find_varying_scalars(size_t argument_slots) {
  offset_scalars_.resize(argument_slots);
  for (const trace::Entry& entry : tape_->entries()) {
    const trace::Signature& signature = *entry.signature;
    const auto slots = tape_->operands(entry);
    const auto first_offset = static_cast<int>(entry.first_runtime_scalar);
    const int first_scalar = first_offset + static_cast<int>(slots.size());
    for (int i = 0; i < std::ssize(slots); ++i) {
      if (std::cmp_less(slots[i], argument_slots) && signature.operands[i].type.span_bytes() > 0) {
        offset_scalars_[slots[i]].push_back(
            {first_offset + i, signature.operands[i].type.element_bytes});
      }
    }
    if (signature.draw_scalar >= 0) draw_scalars_.push_back(first_scalar + signature.draw_scalar);
  }
}

// One run: binds the arguments to the slots, and makes tensors of what comes out.
class Replay::BoundCall {
 public:
  BoundCall(const Replay& replay, const Storages& arguments,
            std::vector<runtime::RuntimeScalar> runtime_scalars)
      : job(std::make_shared<trace::Job>(
            trace::Job{replay.tape_, std::move(runtime_scalars), replay.wanted_})),
        replay_(replay),
        arguments_(arguments),
        slots_(replay.tape_->slots()),
        storages_(slots_.size()) {
    job->device = std::max(replay.device_, 0);
    job->data.resize(slots_.size());
    lazy_storages.resize(on_host() ? 0 : slots_.size());
    size_t s = 0;
    for (; s < arguments.all.size(); ++s) bind_argument(s);
    for (; s < slots_.size(); ++s) bind_other(s);
    if (replay.draw_scalars_.empty()) return;
    const Draws draws = on_host() ? draws_of_the_cpu() : reserve({}, replay.draws_);
    for (int scalar : replay.draw_scalars_) {
      job->runtime_scalars[scalar] = draws.key;
      job->runtime_scalars[scalar + 1] = static_cast<int64_t>(job->runtime_scalars[scalar + 1] +
                                                              static_cast<uint64_t>(draws.counter));
    }
  }

  // The program may have left one value in another's memory, so those move out before any lands.
  void write_back() {
    for (size_t s = 0; on_host() && s < slots_.size(); ++s) {
      if (!job->wanted[s]) continue;
      BufferRef& buffer = job->data[s]->buffer;
      const bool is_home = buffer && s < arguments_.all.size() && buffer->data() == memory_of(s);
      if (buffer && !is_home && is_borrowed(buffer))
        buffer = runtime::copy_of(buffer->data(), buffer->size());
    }
    for (size_t s = 0; s < arguments_.all.size(); ++s) {
      if (!job->wanted[s] || on_device(*arguments_.all[s].first)) continue;
      const BufferRef value = on_host() ? job->data[s]->buffer : download(s);
      if (value && value->data() != memory_of(s))
        std::memcpy(memory_of(s), value->data(), value->size());
    }
  }

  at::Tensor tensor(const Result& result) {
    const size_t s = result.slot;
    if (s < arguments_.all.size()) {
      const Storages::Storage& storage = arguments_.all[s];
      const auto size = static_cast<int64_t>(c10::elementSize(result.meta.dtype));
      return tensor_on(storage.first->storage(), result.meta, result.offset + storage.start / size);
    }
    if (result.on_host && (!storages_[s] || storages_[s].device_type() != c10::kCPU)) {
      BufferRef buffer = !on_host()       ? download(s)
                         : job->wanted[s] ? std::move(job->data[s]->buffer)
                                          : constant(s);
      if (!buffer) buffer = runtime::allocate(slots_[s].bytes);
      runtime::make_exclusive(buffer);
      storages_[s] = share(std::move(buffer));
    }
    if (!storages_[s]) give_storage(s);
    return tensor_on(storages_[s], result.meta, result.offset);
  }

  // Records the tape's ops again, with a storage of their own for each temporary.
  void record() {
    for (size_t s = 0; s < slots_.size(); ++s) {
      if (lazy_storages[s] != nullptr) continue;
      lazy_storages[s] =
          temporaries_
              .emplace_back(std::make_shared<trace::LazyStorage>(slots_[s].bytes, job->device))
              .get();
      lazy_storages[s]->future = job->data[s];
      lazy_storages[s]->sharding = slots_[s].storage->sharding.load();
    }
    const auto release = c10::make_scope_exit([&] {
      for (const auto& each : temporaries_) each->release();
    });
    const trace::Site site = current_site();
    c10::SmallVector<trace::LazyStorage*, 8> storages;
    for (const trace::Entry& entry : job->tape->entries()) {
      storages.clear();
      for (int slot : job->tape->uses(entry)) storages.push_back(lazy_storages[slot]);
      const size_t runtime_scalars =
          entry.signature->operands.size() + entry.signature->scalar_count;
      tracer().record(
          {entry.signature, storages,
           std::span(job->runtime_scalars).subspan(entry.first_runtime_scalar, runtime_scalars),
           site});
    }
  }

  bool on_host() const { return replay_.device_ < 0; }

  bool writes_to_the_host() const {
    for (size_t s = 0; s < arguments_.all.size(); ++s) {
      if (job->wanted[s] && !on_device(*arguments_.all[s].first)) return true;
    }
    return false;
  }

  bool was_launched = false;
  std::shared_ptr<trace::Job> job;
  std::vector<trace::LazyStorage*> lazy_storages;

 private:
  std::byte* memory_of(size_t s) const {
    const c10::Storage& storage = arguments_.all[s].first->storage();
    void* data = job->wanted[s] ? storage.mutable_data() : const_cast<void*>(storage.data());
    return static_cast<std::byte*>(data) + arguments_.all[s].start;
  }

  // What was copied to the slot while it was captured, if anything was.
  BufferRef constant(size_t s) const {
    return slots_[s].is_input ? slots_[s].storage->future->buffer : nullptr;
  }

  // With `value`, or else with the slot's constant.
  trace::LazyStorage& give_storage(size_t s, BufferRef value = nullptr) {
    const at::Tensor bytes = empty_on_device({at::kByte, {slots_[s].bytes}, {1}});
    storages_[s] = bytes.storage();
    lazy_storage(bytes).sharding = slots_[s].storage->sharding.load();
    if (!value) value = constant(s);
    if (value) lazy_storage(bytes).future = std::make_shared<trace::FutureBuffer>(std::move(value));
    return lazy_storage(bytes);
  }

  BufferRef download(size_t s) {
    trace::LazyStorage& storage = lazy_storages[s] != nullptr ? *lazy_storages[s] : give_storage(s);
    // An earlier step's error would leave this call's writes made on the device, and not on the
    // host.
    return runtime::on_host(tracer().value(storage, "a compiled graph's CPU tensor", false,
                                           was_launched ? std::optional(job->step) : std::nullopt));
  }

  void bind_argument(size_t s) {
    const Storages::Storage& storage = arguments_.all[s];
    if (on_host()) {
      TORCH_CHECK(storage.first->is_cpu(), "A graph of CPU tensors was given one on ",
                  storage.first->device());
      job->data[s] = std::make_shared<trace::FutureBuffer>(std::make_shared<BorrowedBuffer>(
          memory_of(s), storage.bytes, job->wanted[s] ? nullptr : frozen_weights(arguments_, s)));
    } else if (storage.first->is_cpu()) {
      lazy_storages[s] = &give_storage(s, runtime::copy_of(memory_of(s), storage.bytes));
    } else {
      TORCH_CHECK(storage.first->device() == device_at(job->device), "A graph for ",
                  device_at(job->device), " was given a tensor on ", storage.first->device());
      lazy_storages[s] = &lazy_storage(*storage.first);
      if (storage.start == 0) return;
      for (const auto& [scalar, size] : replay_.offset_scalars_[s])
        job->runtime_scalars[scalar] += storage.start / size;
    }
  }

  void bind_other(size_t s) {
    if (slots_[s].is_input) job->data[s] = std::make_shared<trace::FutureBuffer>(constant(s));
    if (!job->wanted[s]) return;
    if (!on_host()) lazy_storages[s] = &give_storage(s);
    if (on_host() && !job->data[s]) job->data[s] = std::make_shared<trace::FutureBuffer>();
  }

  const Replay& replay_;
  const Storages& arguments_;
  const std::vector<trace::Slot>& slots_;
  std::vector<c10::Storage> storages_;
  std::vector<std::shared_ptr<trace::LazyStorage>> temporaries_;
};

std::vector<at::Tensor> Replay::splice(const Storages& arguments) const {
  const OnDevice guard(device_);
  BoundCall call(*this, arguments, tape_->runtime_scalars());
  call.record();
  return results_of(call, arguments);
}

std::vector<at::Tensor> Replay::run(const Storages& arguments, const std::string& name) {
  const OnDevice guard(std::max(device_, 0));
  BoundCall call(*this, arguments, tape_->runtime_scalars());
  launch(call, name);
  return results_of(call, arguments);
}

std::optional<std::vector<at::Tensor>> Replay::try_run(const Storages& arguments,
                                                       const std::string& name,
                                                       std::span<StepScalars* const> steps) {
  std::vector<runtime::RuntimeScalar> runtime_scalars = tape_->runtime_scalars();
  for (size_t i = 0; i < optimizer_steps_.size(); ++i) {
    steps[i]->ran_before_failure = false;
    if (!steps[i]->copy_into(*tape_, optimizer_steps_[i], runtime_scalars)) return {};
  }
  const OnDevice guard(device_);
  BoundCall call(*this, arguments, std::move(runtime_scalars));
  try {
    launch(call, name);
  } catch (const c10::Error&) {
    if (call.job->failed_entry.value_or(SIZE_MAX) < repeatable_entries_) return {};
    for (size_t i = 0; i < optimizer_steps_.size(); ++i)
      steps[i]->ran_before_failure = call.job->failed_entry >= optimizer_steps_[i].end;
    throw;
  }
  return results_of(call, arguments);
}

void Replay::launch(BoundCall& call, const std::string& name) {
  if (!tape_->has_effects() && std::find(wanted_.begin(), wanted_.end(), true) == wanted_.end())
    return;
  trace::RunReport report{*tape_, wanted_, {trace::Cause::CompiledCall, {}, name}, call.on_host()};
  {
    const std::scoped_lock lock(mutex_);
    report.variant = variant_;
    report.hash = hash_;
  }
  try {
    call.on_host() ? tracer().replay_on_host(*call.job, report)
                   : tracer().replay(call.job, call.lazy_storages, report,
                                     !optimizer_steps_.empty() || call.writes_to_the_host());
  } catch (...) {
    if (call.on_host()) call.write_back();
    throw;
  }
  call.was_launched = true;
  call.write_back();
  const std::scoped_lock lock(mutex_);
  variant_ = report.variant;
  hash_ = report.hash;
}

std::vector<at::Tensor> Replay::results_of(BoundCall& call, const Storages& arguments) const {
  std::vector<at::Tensor> tensors;
  tensors.reserve(results_.size());
  for (const Result& result : results_) {
    tensors.push_back(result.slot < 0        ? at::Tensor()
                      : result.argument >= 0 ? arguments.tensors[result.argument]
                      : result.repeats >= 0  ? tensors[result.repeats]
                                             : call.tensor(result));
  }
  return tensors;
}

trace::Listing Replay::stablehlo(std::vector<int>& written) const {
  std::vector<trace::Root> roots;
  for (const Result& result : results_) {
    if (result.slot >= 0)
      roots.push_back(
          {tape_->slots()[result.slot].storage.get(), result.meta.type(), result.offset});
  }
  for (int i = 0; i < std::ssize(inputs_); ++i) {
    if (!wanted_[i]) continue;
    written.push_back(i);
    roots.push_back(inputs_[i]);
  }
  return export_for_xla(*tape_, inputs_, roots, tracer().frontend());
}

}  // namespace tarry::aten
