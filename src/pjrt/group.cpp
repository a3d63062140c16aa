// An announcement is a line with the number of earlier collectives, and a line for each new one.
#include "pjrt/group.h"

#include <sstream>

#include "ir/text.h"
#include "runtime/backend.h"

namespace tarry::pjrt {
namespace {

using runtime::DeviceError;

// Stands before the reason, in place of an announcement.
constexpr std::string_view kFailed = "failed: ";

}  // namespace

Group::Group(ir::Dims ranks, int world_size, int position, std::shared_ptr<Store> store,
             std::chrono::milliseconds timeout)
    : ir::Group(std::move(ranks), world_size),
      timeout(timeout),
      position_(position),
      store_(std::move(store)) {
  for (int64_t rank : this->ranks) keys_.push_back(concat("announcement", rank));
  store_->set(keys_.at(position), "0");
}

void Group::announce(std::vector<std::string> collectives) const {
  if (const std::scoped_lock lock(mutex_); !why_closed_.empty())
    throw DeviceError(concat(collectives[0], " failed: ", why_closed_));
  first_ += std::ssize(announced_);
  announced_ = std::move(collectives);
  try {
    store_->set(keys_[position_], concat(first_, '\n', join(announced_, "\n")));
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void Group::meet(bool waits) const {
  const std::chrono::milliseconds limit = waits ? timeout.load() : std::chrono::milliseconds();
  ir::Dims absent;
  try {
    if (poll(limit, [&] { return (absent = absent_ranks()).empty(); }) || !waits) return;
  } catch (const std::exception& error) {
    fail(error.what());
  }
  fail(concat("Timed out after ", limit.count(), " ms, waiting for rank",
              absent.size() > 1 ? "s " : " ", join(absent, ", ")));
}

ir::Dims Group::absent_ranks() const {
  const std::vector<std::string> texts = store_->get(keys_);
  if (texts.empty()) return ranks;
  ir::Dims absent;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (texts[i].starts_with(kFailed)) throw DeviceError(texts[i].substr(kFailed.size()));
    std::istringstream lines(texts[i]);
    std::string line;
    std::getline(lines, line);
    int64_t own = std::stoll(line) - first_;
    for (; std::getline(lines, line); ++own) {
      if (own < 0 || own >= std::ssize(announced_) || line == announced_[own]) continue;
      throw DeviceError(concat("The ranks disagree: rank ", ranks[position_], " runs ",
                               announced_[own], " where rank ", ranks[i], " runs ", line));
    }
    if (own <= 0) absent.push_back(ranks[i]);
  }
  return absent;
}

void Group::close(const std::string& why) const {
  const std::scoped_lock lock(mutex_);
  if (why_closed_.empty()) why_closed_ = why;
}

void Group::fail(const std::string& why) const {
  close(why);
  std::string message = concat(announced_[0], " failed: ", why);
  try {
    store_->set(keys_[position_], concat(kFailed, why));
  } catch (const std::exception&) {
    message += " (The other ranks could not be told.)";
  }
  throw DeviceError(message);
}

}  // namespace tarry::pjrt
