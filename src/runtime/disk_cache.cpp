#include "runtime/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "ir/hash.h"
#include "ir/text.h"
#include "runtime/metrics.h"

namespace tarry::runtime {
namespace {

namespace fs = std::filesystem;

// Also in the names of files that are still being written, so that abandoned ones are trimmed.
constexpr std::string_view kExtension = ".tarry";
constexpr int64_t kTrimsPerFill = 16;

class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  std::optional<std::string> read_if_private(int64_t most_bytes) const {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode) ||
        status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
        status.st_size > most_bytes) {
      return std::nullopt;
    }
    std::string text(status.st_size, 0);
    for (size_t done = 0; done < text.size();) {
      const ssize_t count = ::read(descriptor_, text.data() + done, text.size() - done);
      if (count <= 0) return std::nullopt;
      done += count;
    }
    return text;
  }

  bool write(std::string_view text) const {
    while (!text.empty()) {
      const ssize_t count = ::write(descriptor_, text.data(), text.size());
      if (count <= 0) return false;
      text.remove_prefix(count);
    }
    return true;
  }

  void touch() const { futimens(descriptor_, nullptr); }

 private:
  int descriptor_;
};

std::string checksum(std::string_view text) {
  const uint64_t hash = hash_bytes(text);
  return {reinterpret_cast<const char*>(&hash), sizeof hash};
}

void make_private_folder(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
}

}  // namespace

void DiskCache::configure(Settings settings) {
  const std::scoped_lock lock(mutex_);
  settings_ = std::move(settings);
  written_since_trim_ = -1;
}

std::string DiskCache::full_key(std::string_view key) const {
  return concat("Tarry ", settings_.version, ' ', key.size(), '\n', key);
}

fs::path DiskCache::path_of(std::string_view full_key) const {
  return settings_.folder / concat(hexadecimal(hash_bytes(full_key)), kExtension);
}

// A file is its key, its value, and a checksum of both.
std::optional<std::string> DiskCache::load(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  if (settings_.folder.empty()) return std::nullopt;
  const Stopwatch stopwatch;
  const std::string head = full_key(key);
  const File file(open(path_of(head).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  const std::optional<std::string> text = file.read_if_private(settings_.most_bytes);
  const size_t end = text && text->size() >= head.size() + 8 ? text->size() - 8 : 0;
  if (end == 0 || !text->starts_with(head) ||
      !text->ends_with(checksum(std::string_view(*text).substr(0, end)))) {
    if (text) ++counter("PersistentCacheDeserializeFailure");
    ++counter("PersistentCacheMiss");
    return std::nullopt;
  }
  if (!settings_.read_only) file.touch();
  ++counter("PersistentCacheHit");
  metric("PersistentCacheLoad").add(stopwatch.nanoseconds());
  return text->substr(head.size(), end - head.size());
}

void DiskCache::store(std::string_view key, std::string_view value) {
  const std::scoped_lock lock(mutex_);
  if (settings_.folder.empty() || settings_.read_only) return;
  std::string text = full_key(key);
  const fs::path path = path_of(text);
  text += value;
  text += checksum(text);
  if (std::ssize(text) > settings_.most_bytes / 2) return;
  make_private_folder(settings_.folder);
  std::string draft = concat(path.native(), ".XXXXXX", kExtension);
  const int descriptor = mkostemps(draft.data(), static_cast<int>(kExtension.size()), O_CLOEXEC);
  if (descriptor < 0) return;
  if (!File(descriptor).write(text) || rename(draft.c_str(), path.c_str()) != 0)
    unlink(draft.c_str());
  const bool first = written_since_trim_ < 0;
  written_since_trim_ += std::ssize(text);
  if (!first && written_since_trim_ < settings_.most_bytes / kTrimsPerFill) return;
  written_since_trim_ = 0;
  trim();
}

void DiskCache::reject(std::string_view key) {
  const std::scoped_lock lock(mutex_);
  ++counter("PersistentCacheDeserializeFailure");
  if (!settings_.read_only) unlink(path_of(full_key(key)).c_str());
}

// Removes the least recently used, and leaves room for what is written before the next time.
void DiskCache::trim() const {
  std::vector<std::tuple<fs::file_time_type, int64_t, fs::path>> entries;
  int64_t total = 0;
  std::error_code error;
  for (fs::directory_iterator it(settings_.folder, error), end; !error && it != end;
       it.increment(error)) {
    struct stat status{};
    if (it->path().extension() != kExtension || lstat(it->path().c_str(), &status) != 0) continue;
    std::error_code ignored;
    entries.emplace_back(it->last_write_time(ignored), status.st_size, it->path());
    total += status.st_size;
  }
  std::ranges::sort(entries);
  for (const auto& [time, bytes, path] : entries) {
    if (total <= settings_.most_bytes - settings_.most_bytes / kTrimsPerFill) break;
    unlink(path.c_str());
    total -= bytes;
  }
}

}  // namespace tarry::runtime
