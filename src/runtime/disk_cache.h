// Compiled code that outlives the process. Whatever goes wrong with the disk is only a miss.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

namespace tarry::runtime {

// One file for each entry, holding its whole key. Entries are code that will run, so only files
// that nobody but this user could have written are read.
class DiskCache {
 public:
  static constexpr int64_t kDefaultBytes = int64_t{1} << 30;

  struct Settings {
    std::filesystem::path folder;  // if empty, nothing is kept
    std::string version;           // part of every key
    bool read_only = false;
    int64_t most_bytes = kDefaultBytes;
  };

  void configure(Settings settings);
  std::optional<std::string> load(std::string_view key);
  void store(std::string_view key, std::string_view value);
  // For an entry that was loaded whole, and was of no use all the same.
  void reject(std::string_view key);

 private:
  std::filesystem::path path_of(std::string_view full_key) const;
  std::string full_key(std::string_view key) const;
  void trim() const;

  std::mutex mutex_;
  Settings settings_;
  int64_t written_since_trim_ = -1;  // -1 before the first
};

}  // namespace tarry::runtime
