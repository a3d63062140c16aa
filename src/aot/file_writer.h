// Writes the file that compiled/file.h describes, a blob at a time.
#pragma once

#include "compiled/file.h"

namespace tarry::aot {

// Throws std::system_error.
class FileWriter {
 public:
  // `descriptor` is that of an empty file, open for reading and writing.
  explicit FileWriter(int descriptor) : descriptor_(descriptor) {}

  // Equal blobs are written once.
  compiled::BlobId add(std::span<const std::byte> blob);
  void finish(compiled::Manifest manifest);

 private:
  void write(std::span<const std::byte> bytes, int64_t offset) const;
  compiled::Blob append(std::span<const std::byte> blob, uint64_t checksum);

  int descriptor_;
  int64_t end_ = sizeof(compiled::Header);
  std::vector<compiled::Blob> blobs_;
  std::vector<int64_t> offsets_;
};

}  // namespace tarry::aot
