// An announcement is a line with the number of earlier collectives, and a line for each new one.
#include "pjrt/group.h"

#include <map>
#include <sstream>

#include "ir/text.h"
#include "runtime/backend.h"

namespace tarry::pjrt {
namespace {

using runtime::DeviceError;

// Stands before the reason, in place of an announcement.
constexpr std::string_view kFailed = "failed: ";
// Stands after a line's subject, if it has one.
constexpr char kSubjectEnd = '\t';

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

std::string Group::about(std::string_view subject, std::string_view line) {
  return concat(subject, kSubjectEnd, line);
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
  // Every rank compares every subject, so that none starts a program that two others refuse.
  std::map<std::pair<int64_t, std::string>, std::pair<int64_t, std::string>> first_seen;
  const auto compare = [&](int64_t rank, int64_t index, const std::string& line) {
    const size_t start = line.find(kSubjectEnd) + 1;  // 0 if there is none
    const std::string text = line.substr(start);
    const auto& [other, others_text] =
        first_seen.try_emplace({index, line.substr(0, start)}, rank, text).first->second;
    if (text != others_text)
      throw DeviceError(concat("The ranks disagree: rank ", other, " runs ", others_text,
                               " where rank ", rank, " runs ", text));
  };
  ir::Dims absent;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (texts[i].starts_with(kFailed)) throw DeviceError(texts[i].substr(kFailed.size()));
    std::istringstream lines(texts[i]);
    std::string line;
    std::getline(lines, line);
    int64_t own = std::stoll(line) - first_;
    for (; std::getline(lines, line); ++own) {
      if (own < 0 || own >= std::ssize(announced_) || line == announced_[own]) continue;
      compare(ranks[position_], own, announced_[own]);
      compare(ranks[i], own, line);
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
