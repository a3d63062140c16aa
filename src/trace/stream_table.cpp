#include "trace/stream_table.h"

#include <algorithm>

namespace tarry::trace {
namespace {

struct Membership {
  uint64_t table = 0;
  StreamTable::Streams* streams = nullptr;
  std::shared_ptr<const void> life;
};

thread_local Membership this_thread;

}  // namespace

StreamTable::StreamTable(Frontend& frontend, Runner& runner, const Backends& backends)
    : frontend_(frontend),
      runner_(runner),
      device_count_(backends.device_count),
      queues_(backends.asynchronous ? backends.device_count : 0) {}

StreamTable::Streams* StreamTable::own() const {
  return this_thread.table == id_ ? this_thread.streams : nullptr;
}

StreamTable::Streams& StreamTable::add_this_thread() {
  if (Streams* known = own()) return *known;
  const auto free = std::ranges::find_if(rows_, &Row::is_free);
  Row& row = free != rows_.end() ? *free : rows_.emplace_back();
  for (int device = static_cast<int>(row.streams.size()); device < device_count_; ++device) {
    runtime::Queue* queue = queues_.empty() ? nullptr : &queues_[device];
    row.streams.emplace_back(frontend_, runner_, queue, device);
  }
  this_thread = {id_, &row.streams, std::make_shared<char>()};
  row.owner = this_thread.life;
  row.is_free = false;
  return row.streams;
}

std::vector<Stream*> StreamTable::all() {
  std::vector<Stream*> streams;
  for (Row& row : rows_) {
    for (Stream& stream : row.streams) streams.push_back(&stream);
  }
  return streams;
}

void StreamTable::detach(LazyStorage& storage, const Stream* except) {
  for (Row& row : rows_) {
    Stream& stream = row.streams[storage.device];
    if (&stream != except) stream.detach(storage);
  }
}

std::optional<StreamTable::Claim> StreamTable::claim_an_ended_thread() {
  const auto ended = std::ranges::find_if(
      rows_, [](const Row& row) { return !row.is_free && row.owner.expired(); });
  if (ended == rows_.end()) return std::nullopt;
  Claim claim{&*ended, std::make_shared<char>()};
  ended->owner = claim.life;
  return claim;
}

}  // namespace tarry::trace
