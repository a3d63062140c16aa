#include "aten/record/replay.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/flat_hash_map.h>

#include <cstring>

#include "aten/device/device.h"
#include "aten/device/generator.h"
#include "aten/device/host.h"
#include "trace/tape/capture.h"

namespace tarry::aten {
namespace {

using runtime::BufferRef;

// The caller's own memory, for as long as the call lasts.
class BorrowedBuffer final : public runtime::Buffer {
 public:
  BorrowedBuffer(std::byte* data, size_t bytes) : Buffer(data, bytes) {}
};

bool is_borrowed(const BufferRef& buffer) {
  return dynamic_cast<const BorrowedBuffer*>(buffer.get()) != nullptr;
}

int64_t start_of(const at::Tensor& tensor) {
  return tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
}

int64_t end_of(const at::Tensor& tensor) {
  const size_t span =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return start_of(tensor) + static_cast<int64_t>(span);
}

Draws draws_of_the_cpu() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  auto* source = generator.get<at::CPUGeneratorImpl>();
  return {source->random(), static_cast<int64_t>(source->random64())};
}

}  // namespace

Storages::Storages(std::span<const at::Tensor> tensors, bool absolute) : tensors(tensors) {
  constexpr size_t kFew = 8;
  ska::flat_hash_map<const void*, int> numbers;
  c10::SmallVector<int64_t, 8> ends;
  for (const at::Tensor& tensor : tensors) {
    const auto is_same = [&](const Storage& s) {
      return s.first->storage().is_alias_of(tensor.storage());
    };
    const int number =
        tensors.size() <= kFew
            ? static_cast<int>(std::ranges::find_if(all, is_same) - all.begin())
            : numbers.emplace(tensor.storage().unsafeGetStorageImpl(), static_cast<int>(all.size()))
                  .first->second;
    if (number == std::ssize(all)) {
      all.push_back({&tensor, start_of(tensor), 0, 0});
      ends.push_back(0);
    }
    of.push_back(number);
    Storage& storage = all[number];
    const bool mixed = tensor.itemsize() != storage.first->itemsize();
    storage.start = absolute || mixed ? 0 : std::min(storage.start, start_of(tensor));
    ends[number] = std::max(ends[number], end_of(tensor));
  }
  for (size_t s = 0; s < all.size(); ++s) {
    const auto bytes = static_cast<int64_t>(all[s].first->storage().nbytes());
    TORCH_CHECK(ends[s] <= bytes || ends[s] == all[s].start, "A tensor needs ", ends[s],
                " bytes, but its storage has been resized to ", bytes);
    all[s].reach = absolute ? bytes : ends[s] - all[s].start;
    all[s].bytes = on_device(*all[s].first) ? bytes : all[s].reach;
  }
}

int64_t Storages::offset(size_t tensor) const {
  return (start_of(tensors[tensor]) - all[of[tensor]].start) /
         static_cast<int64_t>(tensors[tensor].itemsize());
}

void Storages::add_to(std::vector<int64_t>& key) const {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& t = tensors[i];
    const int64_t kind = static_cast<int64_t>(t.scalar_type()) | int64_t{t.is_conj()} << 8 |
                         int64_t{t.is_neg()} << 9 | int64_t{on_device(t)} << 10 | t.dim() << 16;
    key.insert(key.end(), {kind, of[i], offset(i), all[of[i]].reach, all[of[i]].bytes});
    key.insert(key.end(), t.sizes().begin(), t.sizes().end());
    key.insert(key.end(), t.strides().begin(), t.strides().end());
  }
}

Replay::Replay(const Storages& arguments, const Trace& trace, int device,
               const std::vector<bool>& on_host)
    : offset_words_(arguments.all.size()), device_(device) {
  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  const OnDevice guard(std::max(device, 0));
  trace::Capture capture;
  std::vector<at::Tensor> storages;
  for (const Storages::Storage& storage : arguments.all) {
    capture.add_input(
        lazy_storage(storages.emplace_back(empty_on_device({at::kByte, {storage.bytes}, {1}}))));
    // Some ops copy the whole of an operand's storage.
    storages.back().storage().set_nbytes(storage.reach);
  }
  std::vector<at::Tensor> stand_ins;
  for (size_t i = 0; i < arguments.tensors.size(); ++i) {
    const Meta meta = Meta::of(arguments.tensors[i]);
    stand_ins.push_back(tensor_on(storages[arguments.of[i]].storage(), meta, arguments.offset(i)));
    inputs_.push_back({&lazy_storage(stand_ins.back()), meta.type(), arguments.offset(i)});
  }
  const std::vector<at::Tensor> tensors = trace(stand_ins);

  trace::Tape& tape = *capture.tape;
  for (size_t s = 0; s < storages.size(); ++s) {
    if (storages[s].storage().nbytes() != static_cast<size_t>(arguments.all[s].reach))
      throw trace::CaptureRefused("it resizes an argument");
  }
  for (size_t r = 0; r < tensors.size(); ++r) {
    const at::Tensor& tensor = tensors[r];
    Result& result = results_.emplace_back();
    if (!tensor.defined()) continue;
    TORCH_CHECK(on_device(tensor), "A compiled graph made a tensor on ", tensor.device());
    const auto place_in = [&](std::span<const at::Tensor> others) {
      const auto same =
          std::ranges::find_if(others, [&](const at::Tensor& t) { return t.is_same(tensor); });
      return same == others.end() ? -1 : static_cast<int>(same - others.begin());
    };
    result = {tape.slot_of(lazy_storage(tensor)),
              place_in(stand_ins),
              place_in(std::span(tensors).first(r)),
              Meta::of(tensor),
              tensor.storage_offset(),
              device < 0 || on_host.at(r)};
    if (result.argument >= 0 && Meta::of(arguments.tensors[result.argument]) != result.meta)
      result.argument = -1;
  }
  wanted_.resize(tape.slots().size());
  for (size_t s = 0; s < storages.size(); ++s) wanted_[s] = tape.slots()[s].written;
  for (const Result& result : results_) {
    if (result.slot >= 0) wanted_[result.slot] = tape.slots()[result.slot].written;
  }
  for (const trace::Entry& entry : tape.entries()) {
    const trace::Signature& signature = *entry.signature;
    const auto slots = tape.operands(entry);
    const auto first = static_cast<int>(entry.first_word);
    for (int i = 0; i < std::ssize(slots); ++i) {
      if (slots[i] < std::ssize(storages))
        offset_words_[slots[i]].emplace_back(first + i, signature.operands[i].type.element_bytes);
    }
    if (signature.draw_word >= 0)
      draw_words_.push_back(first + static_cast<int>(slots.size()) + signature.draw_word);
  }
  draws_ = capture.draws;
  tape_ = capture.tape;
}

// One run: binds the arguments to the slots, and makes tensors of what comes out.
class Replay::Call {
 public:
  Call(const Replay& replay, const Storages& arguments)
      : job(std::make_shared<trace::Job>(
            trace::Job{replay.tape_, replay.tape_->words(), replay.wanted_})),
        replay_(replay),
        arguments_(arguments),
        slots_(replay.tape_->slots()),
        storages_(slots_.size()) {
    job->device = std::max(replay.device_, 0);
    job->data.resize(slots_.size());
    lazy_storages.resize(on_host() ? 0 : slots_.size());
    for (size_t s = 0; s < slots_.size(); ++s)
      s < arguments.all.size() ? bind_argument(s) : bind_other(s);
    if (replay.draw_words_.empty()) return;
    const Draws draws = on_host() ? draws_of_the_cpu() : reserve({}, replay.draws_);
    for (int word : replay.draw_words_) {
      job->words[word] = draws.key;
      job->words[word + 1] =
          static_cast<int64_t>(job->words[word + 1] + static_cast<uint64_t>(draws.counter));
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

  bool on_host() const { return replay_.device_ < 0; }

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
    if (!value) value = constant(s);
    if (value) lazy_storage(bytes).future = std::make_shared<trace::FutureBuffer>(std::move(value));
    return lazy_storage(bytes);
  }

  BufferRef download(size_t s) {
    return tracer().read(lazy_storages[s] != nullptr ? *lazy_storages[s] : give_storage(s),
                         "a compiled graph's CPU tensor");
  }

  void bind_argument(size_t s) {
    const Storages::Storage& storage = arguments_.all[s];
    if (on_host()) {
      TORCH_CHECK(storage.first->is_cpu(), "A graph of CPU tensors was given one on ",
                  storage.first->device());
      job->data[s] = std::make_shared<trace::FutureBuffer>(
          std::make_shared<BorrowedBuffer>(memory_of(s), storage.bytes));
    } else if (storage.first->is_cpu()) {
      lazy_storages[s] = &give_storage(s, runtime::copy_of(memory_of(s), storage.bytes));
    } else {
      TORCH_CHECK(storage.first->device() == device_at(job->device), "A graph for ",
                  device_at(job->device), " was given a tensor on ", storage.first->device());
      lazy_storages[s] = &lazy_storage(*storage.first);
      if (storage.start == 0) return;
      for (const auto& [word, size] : replay_.offset_words_[s])
        job->words[word] += storage.start / size;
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
};

std::vector<at::Tensor> Replay::run(const Storages& arguments, const std::string& name) {
  const OnDevice guard(std::max(device_, 0));
  Call call(*this, arguments);
  if (tape_->has_effects() || std::find(wanted_.begin(), wanted_.end(), true) != wanted_.end()) {
    trace::RunReport report{
        *tape_, wanted_, {trace::Cause::CompiledCall, {}, name}, call.on_host()};
    {
      const std::scoped_lock lock(mutex_);
      report.variant = variant_;
      report.hash = hash_;
    }
    try {
      call.on_host() ? tracer().replay_on_host(*call.job, report)
                     : tracer().replay(call.job, call.lazy_storages, report);
    } catch (...) {
      if (call.on_host()) call.write_back();
      throw;
    }
    call.write_back();
    const std::scoped_lock lock(mutex_);
    variant_ = report.variant;
    hash_ = report.hash;
  }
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
  return list_for_xla(*tape_, inputs_, roots, true, false, tracer().frontend());
}

}  // namespace tarry::aten
