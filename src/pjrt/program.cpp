#include "pjrt/program.h"

#include <algorithm>
#include <bit>

#include "runtime/metrics.h"

namespace tarry::pjrt {

using runtime::BufferRef;

class Program::Run {
 public:
  Run(const Program& program, const runtime::Arguments& arguments)
      : program_(program), arguments_(arguments), values_(program.place_count_) {}

  BufferRef& at(int place) {
    return place < program_.input_count_ ? arguments_.inputs[place] : values_[place];
  }

  void on_host(const Step& step) {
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

  void on_device(const Step& step) {
    static runtime::Counter& executions = runtime::counter("PjrtExecute");
    static runtime::Counter& donations = runtime::counter("PjrtDonate");
    const Client& client = program_.client_;
    std::vector<abi::Handle> handles;
    ir::Dims shared;
    std::vector<size_t> donated;
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      BufferRef& input = at(step.inputs[i]);
      handles.push_back(client.place(input, step.dtypes[i], arguments_.device).handle);
      if (step.aliased_result[i] < 0) continue;
      input.use_count() == 1 ? donated.push_back(i) : shared.push_back(static_cast<int64_t>(i));
    }
    std::vector<BufferRef> words;
    for (const hlo::WordVector& vector : step.vectors) {
      words.push_back(upload(vector));
      handles.push_back(static_cast<const DeviceBuffer&>(*words.back()).handle);
    }
    std::vector<BufferRef> results;
    try {
      results = step.executable->run(handles, shared, step.results, arguments_.device);
    } catch (const runtime::DeviceError&) {
      for (size_t i : donated) {
        BufferRef& input = at(step.inputs[i]);
        if (static_cast<const DeviceBuffer&>(*input).is_deleted()) input.reset();
      }
      throw;
    }
    ++executions;
    donations += std::ssize(donated);
    for (size_t i : donated) at(step.inputs[i]).reset();
    if (results.size() > step.outputs.size() &&
        *results.back()->download()->data() == std::byte{0}) {
      // The program has given the inputs back as they were.
      for (size_t i : donated) at(step.inputs[i]) = results[step.aliased_result[i]];
      throw runtime::CheckFailed();
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) at(step.outputs[i]) = std::move(results[i]);
  }

 private:
  BufferRef upload(const hlo::WordVector& vector) const {
    std::vector<runtime::Word> words;
    std::vector<float> floats;
    for (int word : vector.words) {
      words.push_back(arguments_.words[word]);
      floats.push_back(static_cast<float>(std::bit_cast<double>(words.back())));
    }
    const void* data =
        vector.dtype == ir::DType::F32 ? static_cast<void*>(floats.data()) : words.data();
    return program_.client_.upload(data, words.size() * size_of(vector.dtype), vector.dtype,
                                   arguments_.device);
  }

  const Program& program_;
  const runtime::Arguments& arguments_;
  std::vector<BufferRef> values_;
};

Program::Program(const Client& client, std::vector<Step> steps, int input_count, int place_count,
                 std::vector<int> outputs, runtime::MemoryUse memory)
    : client_(client),
      steps_(std::move(steps)),
      input_count_(input_count),
      place_count_(place_count),
      outputs_(std::move(outputs)),
      memory_(memory) {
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
  for (const Step& step : steps_) {
    if (step.executable)
      use.temporaries = std::max(use.temporaries, step.executable->temporary_bytes());
  }
  return use;
}

std::vector<BufferRef> Program::run(const runtime::Arguments& arguments) const {
  Run run(*this, arguments);
  // An input that is also an output is then shared, and so is not overwritten.
  std::vector<BufferRef> outputs;
  for (int place : outputs_) outputs.push_back(run.at(place));
  for (const Step& step : steps_) {
    const auto act = [&] { step.executable ? run.on_device(step) : run.on_host(step); };
    arguments.monitor ? arguments.monitor(step.info, act) : act();
    for (int place : step.released) run.at(place).reset();
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i]) outputs[i] = run.at(outputs_[i]);
  }
  return outputs;
}

}  // namespace tarry::pjrt
