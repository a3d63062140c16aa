#include "trace/tracer.h"

#include <algorithm>
#include <cstring>

#include "ir/text.h"

namespace tarry::trace {

using runtime::BufferRef;

// Nobody waits for this lock while holding the frontend's, so its holder may take that one.
class Tracer::Lock {
 public:
  explicit Lock(Tracer& tracer) : tracer_(tracer) {
    if (tracer.disowned_) {
      throw std::runtime_error(
          "The xla device cannot be used in a forked child of a process that has used it. "
          "Start child processes with the 'spawn' method.");
    }
    if (!tracer.mutex_.try_lock()) {
      if (tracer.owner_ == std::this_thread::get_id()) {
        throw std::runtime_error(
            "The xla device was used by a finalizer or signal handler while it was compiling.");
      }
      tracer.frontend_.while_others_run([&] { tracer.mutex_.lock(); });
    }
    tracer.owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  ~Lock() {
    tracer_.owner_.store({}, std::memory_order_relaxed);
    tracer_.mutex_.unlock();
  }

 private:
  Tracer& tracer_;
};

namespace {

// The outermost first.
thread_local std::vector<std::shared_ptr<Region>> open_regions;

void require_value(const Cell& cell) {
  if (cell.failure) throw std::runtime_error("This tensor has no value: " + *cell.failure);
}

}  // namespace

void Tracer::record(const Call& call) {
  const Lock lock(*this);
  used_ = true;
  const std::vector<std::shared_ptr<Region>>& regions = open_regions;
  if (regions.empty() &&
      (tape_.entries().size() >= kMostEntries || Cell::orphaned_bytes > kMostOrphanedBytes)) {
    flush_locked(Cause::Bound);
  }
  const std::vector<Operand>& operands = call.signature->operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Cell& cell = *call.cells[i];
    if (cell.failure && !operands[i].overwrites(cell.bytes)) require_value(cell);
  }
  for (const auto& region : regions) region->admit(call, frontend_);
  for (const auto& region : regions) region->advance(call, frontend_);

  for (Cell* cell : call.cells) cell->failure.reset();
  tape_.append(call);
  if (runner_.observer && !call.signature->fragment)
    runner_.observer->met_unlowered(call.signature->name(), call.site);
  if (eager && regions.empty()) flush_locked(Cause::Eager);
}

void Tracer::note_unlowered(const std::string& op) {
  const Lock lock(*this);
  if (runner_.observer) runner_.observer->met_unlowered(op, frontend_.current_site());
}

void Tracer::flush(Cause cause) {
  const Lock lock(*this);
  refuse_in_full_graph("a sync");
  flush_locked(cause);
}

void Tracer::flush_locked(Cause cause, std::string_view op) {
  runner_.run(tape_, {cause, std::string(op), open_regions.empty() ? "" : open_regions[0]->name});
}

BufferRef Tracer::read(Cell& cell, std::string_view op, bool to_write) {
  const Lock lock(*this);
  refuse_in_full_graph(op);
  if (tape_.is_pending(cell) || tape_.has_effects() || (to_write && cell.slot >= 0))
    flush_locked(Cause::Read, op);
  require_value(cell);
  if (!cell.buffer) {
    tape_.detach(cell);
    cell.buffer = runtime::allocate(cell.bytes);
    std::memset(cell.buffer->data(), 0, cell.bytes);
  }
  if (to_write) runtime::make_exclusive(cell.buffer);
  return cell.buffer;
}

void Tracer::assign(Cell& cell, BufferRef buffer) {
  const Lock lock(*this);
  used_ = true;
  tape_.detach(cell);
  cell.buffer = std::move(buffer);
  cell.failure.reset();
}

bool Tracer::has_value(const Cell& cell) {
  const Lock lock(*this);
  return cell.buffer || cell.failure || tape_.is_pending(cell);
}

void Tracer::enter(const std::shared_ptr<Region>& region) {
  const Lock lock(*this);
  if (open_regions.empty())
    runner_.run(tape_, {Cause::RegionEntry, {}, region->name + "_clear_pending"});
  open_regions.push_back(region);
}

void Tracer::leave(Region& region, bool succeeded) {
  std::erase_if(open_regions, [&](const auto& open) { return open.get() == &region; });
  const Lock lock(*this);
  // As in eager, what ran before an exception has taken effect.
  if (open_regions.empty()) runner_.run(tape_, {Cause::RegionExit, {}, region.name});
  if (!succeeded) return;
  region.admit_end(frontend_);
  region.commit();
}

bool Tracer::in_region() { return !open_regions.empty(); }

const Region* Tracer::full_graph_region() {
  const auto strict =
      std::ranges::find_if(open_regions, [](const auto& region) { return region->full_graph; });
  return strict == open_regions.end() ? nullptr : strict->get();
}

void Tracer::refuse_in_full_graph(std::string_view op) {
  const Region* region = full_graph_region();
  if (region == nullptr) return;
  frontend_.raise(
      Refusal::GraphBreak,
      concat("Unexpected execution happens inside the compiled function, exiting: ", op, " at ",
             frontend_.describe(frontend_.current_site()), " needs values, but ", region->name,
             " was compiled with full_graph=True"));
}

void Tracer::with_lock(const std::function<void(const Tape&, Runner&)>& work) {
  const Lock lock(*this);
  work(tape_, runner_);
}

}  // namespace tarry::trace
