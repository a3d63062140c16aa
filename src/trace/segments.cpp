#include "trace/segments.h"

#include <algorithm>
#include <utility>

#include "runtime/metrics.h"
#include "trace/tape/cuts.h"
#include "trace/tape/lower.h"

namespace tarry::trace {
namespace {

using runtime::BufferRef;

// An input that the tape updates is copied, which is cheap for a counter and not for a cache.
constexpr int64_t kMostUpdatedBytes = 64 << 10;

// Each list gives the whole tape's numbers for the segment's own.
struct Segment {
  std::vector<int> entries;
  std::vector<int> slots;
  std::vector<int> runtime_scalars;
  std::vector<int> outputs;    // their slots, or -1 for an input that is only passed through
  std::vector<bool> is_given;  // by slot: whether it still holds an input of the whole
  std::vector<int> dying;      // temporaries that no later segment uses
  ExecutableRef program;
};

// No segment overwrites an input of the whole, so a failure in any leaves them all as they were.
class SegmentedProgram final : public runtime::Executable {
 public:
  SegmentedProgram(const Tape& tape, std::vector<bool> wanted, std::vector<Segment> segments)
      : wanted_(std::move(wanted)), segments_(std::move(segments)) {
    for (size_t s = 0; s < wanted_.size(); ++s) {
      const Slot& slot = tape.slots()[s];
      memory_.inputs += slot.is_input ? slot.bytes : 0;
      memory_.outputs += wanted_[s] ? slot.bytes : 0;
    }
  }

  std::vector<BufferRef> run(const runtime::Arguments& arguments) const override {
    std::vector<BufferRef> made(wanted_.size());
    for (const Segment& segment : segments_) run(segment, arguments, made);
    std::vector<BufferRef> outputs;
    for (size_t s = 0; s < wanted_.size(); ++s) {
      if (wanted_[s]) outputs.push_back(std::move(made[s]));
    }
    return outputs;
  }

  runtime::MemoryUse memory() const override {
    runtime::MemoryUse use = memory_;
    for (const Segment& segment : segments_) {
      const runtime::MemoryUse own = segment.program->memory();
      use.temporaries = std::max(use.temporaries, own.temporaries);
    }
    return use;
  }

 private:
  void run(const Segment& segment, const runtime::Arguments& whole,
           std::vector<BufferRef>& made) const {
    const auto home = [&](size_t i) -> BufferRef& {
      return segment.is_given[i] ? whole.inputs[segment.slots[i]] : made[segment.slots[i]];
    };
    std::vector<runtime::RuntimeScalar> runtime_scalars;
    runtime_scalars.reserve(segment.runtime_scalars.size());
    for (int scalar : segment.runtime_scalars)
      runtime_scalars.push_back(whole.runtime_scalars[scalar]);
    std::vector<BufferRef> inputs(segment.slots.size());
    runtime::Arguments own{
        .inputs = inputs, .runtime_scalars = runtime_scalars, .device = whole.device};
    own.replaced = [&](int i) {
      if (!segment.is_given[i] || !whole.replaced) return;
      home(i) = inputs[i];
      whole.replaced(segment.slots[i]);
    };
    if (whole.monitor) {
      own.monitor = [&](runtime::StepInfo step, const std::function<void()>& body) {
        for (int& origin : step.origins) origin = segment.entries[origin];
        whole.monitor(step, body);
      };
    }
    // Buffers are moved and not shared, so that the program can tell which it may overwrite.
    const auto give_back = [&] {
      for (size_t i = 0; i < inputs.size(); ++i) home(i) = std::move(inputs[i]);
    };
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = std::move(home(i));
    std::vector<BufferRef> outputs;
    try {
      outputs = segment.program->run(own);
    } catch (...) {
      give_back();
      throw;
    }
    give_back();
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (segment.outputs[i] >= 0) made[segment.outputs[i]] = std::move(outputs[i]);
    }
    for (int slot : segment.dying) made[slot].reset();
  }

  std::vector<bool> wanted_;
  std::vector<Segment> segments_;
  runtime::MemoryUse memory_;
};

// Describes the segments of one tape, one after another.
class SegmentMaker {
 public:
  SegmentMaker(const Tape& tape, const std::vector<bool>& wanted, const Cuts& cuts)
      : tape_(tape),
        wanted_(wanted),
        cuts_(cuts),
        numbers_(wanted.size(), -1),
        was_written_(wanted.size()) {}

  // Takes a range of the needed entries. Gives the segment without its program.
  Segment describe(int first, int end) {
    Segment segment{.entries = {cuts_.entries.begin() + first, cuts_.entries.begin() + end}};
    key.clear();
    is_input_.clear();
    is_written_.clear();
    for (int e : segment.entries) add(tape_.entries()[e], first, segment);
    is_output_.clear();
    is_donatable_.clear();
    for (size_t i = 0; i < segment.slots.size(); ++i) {
      const int s = segment.slots[i];
      const Cuts::Life& life = cuts_.lives[s];
      const bool is_read_later = wanted_[s] || life.last >= end;
      const bool is_given = tape_.slots()[s].is_input && !was_written_[s];
      // The engine keeps an input in packed form alone only if it is not an output, and another
      // segment may need this one as it is.
      const bool is_shared =
          is_given && !is_written_[i] && (life.first < first || life.last >= end);
      was_written_[s] = was_written_[s] || is_written_[i];
      segment.is_given.push_back(is_given);
      is_output_.push_back((is_written_[i] && is_read_later) || is_shared);
      is_donatable_.push_back(is_output_.back() && !is_given);
      if (is_output_.back()) segment.outputs.push_back(is_shared ? -1 : s);
      if (!is_read_later && life.first < first) segment.dying.push_back(s);
      key.push_back(tape_.slots()[s].bytes << 3 | int64_t{is_input_[i]} << 2 |
                    int64_t{is_donatable_[i]} << 1 | int64_t{is_output_[i]});
      numbers_[s] = -1;
    }
    key.push_back(std::ssize(segment.entries));
    return segment;
  }

  // Of the segment that was described last.
  ExecutableRef compile(const Segment& segment, runtime::Backend& backend) const {
    Tape own;
    std::unordered_map<int, std::shared_ptr<LazyStorage>> stand_ins;
    for (size_t i = 0; i < segment.slots.size(); ++i) {
      const auto storage = std::make_shared<LazyStorage>(tape_.slots()[segment.slots[i]].bytes);
      if (is_input_[i]) storage->future = std::make_shared<FutureBuffer>();
      stand_ins[segment.slots[i]] = storage;
    }
    std::vector<LazyStorage*> storages;
    for (int e : segment.entries) {
      const Entry& entry = tape_.entries()[e];
      storages.clear();
      for (int slot : tape_.uses(entry)) storages.push_back(stand_ins[slot].get());
      own.append({entry.signature, storages,
                  std::span(tape_.runtime_scalars())
                      .subspan(entry.first_runtime_scalar, runtime_scalar_count(entry))});
    }
    ++runtime::counter("SegmentCompile");
    return backend.compile(lower(own, is_output_, backend), is_donatable_, own.runtime_scalars());
  }

  std::vector<int64_t> key;  // equal for segments that can share a program

 private:
  static size_t runtime_scalar_count(const Entry& entry) {
    return entry.signature->operands.size() + entry.signature->scalar_count;
  }

  void add(const Entry& entry, int first, Segment& segment) {
    const std::vector<Operand>& operands = entry.signature->operands;
    const auto uses = tape_.uses(entry);
    key.push_back(static_cast<int64_t>(entry.signature->id));
    for (size_t i = 0; i < uses.size(); ++i) {
      int& number = numbers_[uses[i]];
      if (number < 0) {
        number = static_cast<int>(segment.slots.size());
        segment.slots.push_back(uses[i]);
        is_input_.push_back(tape_.slots()[uses[i]].is_input || cuts_.lives[uses[i]].first < first);
        is_written_.push_back(false);
      }
      if (i >= operands.size() || operands[i].written) is_written_[number] = true;
      key.push_back(number);
    }
    for (size_t i = 0; i < runtime_scalar_count(entry); ++i)
      segment.runtime_scalars.push_back(static_cast<int>(entry.first_runtime_scalar + i));
  }

  const Tape& tape_;
  const std::vector<bool>& wanted_;
  const Cuts& cuts_;
  std::vector<int> numbers_;       // by the tape's slot: the current segment's, or -1
  std::vector<bool> was_written_;  // likewise: by an earlier segment
  std::vector<bool> is_input_, is_written_, is_output_, is_donatable_;  // by the segment's slot
};

}  // namespace

ExecutableRef Segmenter::compile(const Tape& tape, const std::vector<bool>& wanted,
                                 runtime::Backend& backend) {
  int64_t updated_bytes = 0;
  for (const Slot& slot : tape.slots())
    updated_bytes += slot.is_input && slot.written ? slot.bytes : 0;
  const auto is_external = [](const Entry& entry) { return entry.signature->external; };
  if (updated_bytes > kMostUpdatedBytes || std::ranges::any_of(tape.entries(), is_external))
    return nullptr;
  const Cuts cuts(tape, wanted);
  if (cuts.ends.empty()) return nullptr;
  SegmentMaker maker(tape, wanted, cuts);
  std::vector<Segment> segments;
  int first = 0;
  for (int end : cuts.ends) {
    Segment& segment = segments.emplace_back(maker.describe(std::exchange(first, end), end));
    const ExecutableRef* known = programs_.find(maker.key);
    segment.program =
        known != nullptr ? *known : programs_.insert(maker.key, maker.compile(segment, backend));
  }
  return std::make_shared<SegmentedProgram>(tape, wanted, std::move(segments));
}

}  // namespace tarry::trace
