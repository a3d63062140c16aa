// A compiled model's file: a header, the blobs in order, and the manifest. Each starts at a
// multiple of kBlobAlignment, and its checksum covers the zeros that pad it.
#pragma once

#include <array>

#include "compiled/manifest.h"
#include "cpu/support/host.h"

namespace tarry::compiled {

inline constexpr uint64_t kFormatVersion = 1;
inline constexpr int64_t kBlobAlignment = 64;
inline constexpr int64_t kMaxManifestBytes = int64_t{1} << 28;

struct Header {
  // Like PNG's, so that a transfer as text is noticed.
  static constexpr std::array<char, 8> kMagic{'\x89', 'T', 'A', 'R', 'R', 'Y', '\r', '\n'};

  uint64_t checksum_of_the_rest() const;

  std::array<char, 8> magic = kMagic;
  uint64_t version = kFormatVersion;
  int64_t file_bytes = 0;
  Blob manifest;
  std::array<uint64_t, 2> unused{};
  uint64_t checksum = 0;
};
static_assert(sizeof(Header) == kBlobAlignment);

inline int64_t padded_size(int64_t bytes) {
  return (bytes + kBlobAlignment - 1) / kBlobAlignment * kBlobAlignment;
}

// Of a blob without its padding.
uint64_t checksum_of(std::span<const std::byte> blob);

// Mapped, so that processes share its pages.
class File {
 public:
  explicit File(const std::string& path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // Reads without the mapping, so that a blob that no run touches takes no memory.
  void verify(const std::vector<BlobId>& blobs, const cpu::Threads& threads) const;
  std::span<const std::byte> blob(BlobId blob) const {
    return {mapping_.get() + offsets_[blob], static_cast<size_t>(manifest.blobs[blob].bytes)};
  }

  Manifest manifest;

 private:
  struct Descriptor {
    ~Descriptor();
    int number;
  };

  void read(void* to, int64_t bytes, int64_t offset) const;
  Header read_header(int64_t file_bytes) const;

  Descriptor descriptor_;
  std::vector<int64_t> offsets_;  // by blob
  std::shared_ptr<const std::byte> mapping_;
};

// Anonymous pages if `descriptor` is -1. They are unmapped when their last owner goes.
std::shared_ptr<std::byte> map_pages(size_t bytes, int protection, int descriptor = -1);

}  // namespace tarry::compiled
