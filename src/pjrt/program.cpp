#include "pjrt/program.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "pjrt/launch.h"
#include "runtime/metrics.h"
#include "runtime/owners.h"

namespace tarry::pjrt {

using runtime::BufferRef;

class Program::Run {
 public:
  Run(const Program& program, const runtime::Arguments& arguments)
      : program_(program), arguments_(arguments), values_(program.place_count_) {
    // An input that is also an output is then shared, and so is not overwritten.
    for (int place : program.outputs_) outputs_.push_back(at(place));
  }

  std::vector<BufferRef> outputs() && {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!outputs_[i]) outputs_[i] = at(program_.outputs_[i]);
    }
    return std::move(outputs_);
  }

  BufferRef& at(int place) {
    return place < program_.input_count_ ? arguments_.inputs[place] : values_[place];
  }

  void on_host(const PluginStep& step) {
    std::vector<BufferRef> operands;
    for (int place : step.inputs) operands.push_back(runtime::on_host(at(place)));
    const std::span mutated = std::span(step.call.attrs).subspan(1);
    for (int64_t i : mutated) runtime::make_exclusive(operands[i]);
    std::vector<std::byte*> storages;
    for (const BufferRef& operand : operands) storages.push_back(operand->data());
    std::vector<BufferRef> results(step.outputs.size() - mutated.size());
    arguments_.call(static_cast<const runtime::HostOp&>(*step.call.callee), step.call.origin,
                    storages, step.call.attrs[0], results);
    auto output = step.outputs.begin();
    for (int64_t i : mutated) at(*output++) = operands[i];
    for (BufferRef& result : results) at(*output++) = std::move(result);
  }

  std::shared_ptr<Launch> start(const PluginStep& step, BufferRef flag) {
    static runtime::Counter& executions = runtime::counter("PjrtExecute");
    static runtime::Counter& donations = runtime::counter("PjrtDonate");
    const Transfers& transfers = program_.transfers_;
    LoadedExecutable::Lists handles(transfers.client.own_devices(step.executable->partitions));
    const auto pass = [&](BufferRef& buffer) {
      const DeviceBuffer& placed =
          transfers.place(buffer, step.parameters[handles[0].size()], arguments_.device);
      for (size_t i = 0; i < handles.size(); ++i) handles[i].push_back(placed.shards[i]);
    };
    ir::Dims shared;
    donated_.clear();
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      BufferRef& input = at(step.inputs[i]);
      pass(input);
      if (step.aliased_result[i] < 0) continue;
      runtime::owner_count(input) == 1 ? donated_.push_back(i)
                                       : shared.push_back(static_cast<int64_t>(i));
    }
    const auto upload = [&](const void* data) {
      const Layout& layout = step.parameters[handles[0].size()];
      return transfers.upload(
          runtime::copy_of(static_cast<const std::byte*>(data), layout.type.bytes()), layout,
          arguments_.device);
    };
    const bool all_is_well = true;
    if (step.has_flag) pass(flag ? flag : flag = upload(&all_is_well));
    const std::vector<runtime::RuntimeScalar> scalars =
        step.scalars.evaluate(arguments_.runtime_scalars);
    std::vector<BufferRef> vectors;
    for (const hlo::ScalarVector& vector : step.vectors)
      pass(vectors.emplace_back(upload(packed(vector, scalars).data())));

    require_memory(step, static_cast<int>(handles.size()));
    const Client& client = transfers.client;
    std::optional<Rendezvous> others;
    if (Rendezvous::is_needed(client, *step.executable)) {
      if (arguments_.journal != nullptr && !step.groups.empty())
        arguments_.journal->note_collectives();
      others.emplace(client, step.executable, step.groups);
    }

    LoadedExecutable::Started started;
    try {
      const size_t count = step.results.size();
      started = others ? others->start(handles, shared, count, arguments_.device)
                       : step.executable->start(handles, shared, count, arguments_.device);
    } catch (const runtime::DeviceError&) {
      for (size_t i : donated_) {
        BufferRef& input = at(step.inputs[i]);
        if (client.plugin().is_stuck() || DeviceBuffer::of(input).is_deleted()) input.reset();
      }
      throw;
    }
    program_.has_started_ = true;
    ++executions;
    donations += std::ssize(donated_);
    for (size_t i : donated_) at(step.inputs[i]).reset();
    std::vector<BufferRef> results =
        transfers.adopt(started.results, step.results, arguments_.device);
    for (size_t i = 0; i < step.outputs.size(); ++i) at(step.outputs[i]) = std::move(results[i]);
    if (step.results.size() == step.outputs.size() + 2) own_checks_ = results[step.outputs.size()];
    auto launch = std::make_shared<Launch>(client.plugin(), started.events,
                                           step.has_flag ? results.back() : flag, step.can_fail);
    if (others) others->wait_for(*launch);
    return launch;
  }

  void on_device(const PluginStep& step) {
    if (start(step, nullptr)->wait()) return;
    // The program has given the inputs back as they were.
    for (size_t i : donated_) at(step.inputs[i]) = at(step.outputs[step.aliased_result[i]]);
    if (step.groups.empty() || *runtime::on_host(own_checks_)->data() == std::byte{0})
      throw runtime::CheckFailed();
    throw runtime::DeviceError("Another rank's step failed, so its collectives had no results");
  }

 private:
  // XLA allocates a program's memory only after it has taken the donated inputs, which a failure
  // then destroys. The other ranks would also be left waiting in a collective.
  void require_memory(const PluginStep& step, int devices) const {
    constexpr int64_t kSmall = 1 << 20;
    constexpr int64_t kAlignment = 256;
    const Client& client = program_.transfers_.client;
    const bool is_at_stake = !donated_.empty() || Rendezvous::is_needed(client, *step.executable);
    if (!is_at_stake || !client.has_device_memory()) return;
    std::vector<bool> has_memory(step.results.size());
    for (size_t i : donated_) has_memory[step.aliased_result[i]] = true;
    // One block stands for all the small results.
    ir::Dims sizes{0};
    for (size_t i = 0; i < step.results.size(); ++i) {
      const int64_t bytes = step.results[i].shard_type().bytes();
      if (has_memory[i]) continue;
      if (bytes < kSmall) {
        sizes[0] += bytes + kAlignment;
      } else {
        sizes.push_back(bytes);
      }
    }
    sizes.push_back(step.temporary_bytes);
    for (int i = 0; i < devices; ++i)
      client.require_memory(step.executable->partitions > 1 ? i : arguments_.device, sizes);
  }

  static std::vector<runtime::RuntimeScalar> packed(
      const hlo::ScalarVector& vector, const std::vector<runtime::RuntimeScalar>& scalars) {
    std::vector<runtime::RuntimeScalar> runtime_scalars;
    std::vector<float> floats;
    for (int place : vector.places) {
      runtime_scalars.push_back(scalars[place]);
      floats.push_back(static_cast<float>(std::bit_cast<double>(runtime_scalars.back())));
    }
    if (vector.dtype == ir::DType::F32)
      std::memcpy(runtime_scalars.data(), floats.data(), floats.size() * sizeof(float));
    return runtime_scalars;
  }

  const Program& program_;
  const runtime::Arguments& arguments_;
  std::vector<BufferRef> values_;
  std::vector<BufferRef> outputs_;
  std::vector<size_t> donated_;  // inputs of the last device step
  BufferRef own_checks_;         // whether they held, if that step has collectives
};

Program::Program(const Transfers& transfers, std::vector<PluginStep> steps, int input_count,
                 int place_count, std::vector<int> outputs, runtime::MemoryUse memory,
                 std::vector<const ir::Sharding*> shardings)
    : transfers_(transfers),
      steps_(std::move(steps)),
      input_count_(input_count),
      place_count_(place_count),
      outputs_(std::move(outputs)),
      memory_(memory),
      shardings_(std::move(shardings)) {
  std::vector<bool> used_later(place_count);
  for (int place : outputs_) used_later[place] = true;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    for (const std::vector<int>* places : {&step->inputs, &step->outputs}) {
      for (int place : *places) {
        if (place >= input_count && !used_later[place]) step->released.push_back(place);
        used_later[place] = true;
      }
    }
  }
}

runtime::MemoryUse Program::memory() const {
  runtime::MemoryUse use = memory_;
  for (const PluginStep& step : steps_)
    use.temporaries = std::max(use.temporaries, step.temporary_bytes);
  return use;
}

// A program that was launched behind a failure is run again, which its collectives cannot be.
bool Program::can_launch() const {
  return steps_.size() == 1 && steps_[0].executable &&
         !Rendezvous::is_needed(transfers_.client, *steps_[0].executable);
}

bool Program::may_not_fit() const { return !has_started_ && transfers_.client.has_device_memory(); }

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  Run run(*this, arguments);
  for (const PluginStep& step : steps_) {
    const auto act = [&] { step.executable ? run.on_device(step) : run.on_host(step); };
    arguments.monitor ? arguments.monitor(step.info, act) : act();
    for (int place : step.released) run.at(place).reset();
  }
  return std::move(run).outputs();
}

std::shared_ptr<runtime::Launch> Program::launch(const runtime::Arguments& arguments,
                                                 const runtime::Launch* after) const {
  Run run(*this, arguments);
  const std::shared_ptr<Launch> launched =
      run.start(steps_[0], after != nullptr ? static_cast<const Launch*>(after)->flag : nullptr);
  launched->outputs = std::move(run).outputs();
  return launched;
}

std::vector<runtime::AddedCollective> Program::collectives() const {
  std::vector<runtime::AddedCollective> all;
  for (const PluginStep& step : steps_) {
    if (step.executable && step.groups.empty())
      std::ranges::move(step.executable->collectives(), std::back_inserter(all));
  }
  return all;
}

}  // namespace tarry::pjrt
