#include "aot/file_writer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <system_error>

namespace tarry::aot {

using namespace compiled;

void FileWriter::write(std::span<const std::byte> bytes, int64_t offset) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
    offset += std::max<ssize_t>(count, 0);
  }
}

Blob FileWriter::append(std::span<const std::byte> blob, uint64_t checksum) {
  const int64_t bytes = std::ssize(blob);
  write(blob, end_);
  write(std::vector<std::byte>(padded_size(bytes) - bytes), end_ + bytes);
  end_ += padded_size(bytes);
  return {bytes, checksum};
}

BlobId FileWriter::add(std::span<const std::byte> blob) {
  const uint64_t checksum = checksum_of(blob);
  for (BlobId id = 0; id < std::ssize(blobs_); ++id) {
    if (blobs_[id].checksum != checksum || blobs_[id].bytes != std::ssize(blob)) continue;
    if (blob.empty()) return id;
    const std::shared_ptr<std::byte> written = map_pages(end_, PROT_READ, descriptor_);
    if (std::memcmp(written.get() + offsets_[id], blob.data(), blob.size()) == 0) return id;
  }
  offsets_.push_back(end_);
  blobs_.push_back(append(blob, checksum));
  return static_cast<BlobId>(blobs_.size()) - 1;
}

void FileWriter::finish(Manifest manifest) {
  manifest.blobs = blobs_;
  const std::vector<int64_t> words = encode(manifest);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(words));
  if (std::ssize(bytes) > kMaxManifestBytes)
    throw std::length_error("its manifest would pass the limit of 256 MiB");
  decode_manifest(words);
  Header header{.manifest = append(bytes, checksum_of(bytes))};
  header.file_bytes = end_;
  header.checksum = header.checksum_of_the_rest();
  write(std::as_bytes(std::span(&header, 1)), 0);
}

}  // namespace tarry::aot
