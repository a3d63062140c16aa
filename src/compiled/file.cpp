#include "compiled/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"
#include "ir/hash.h"
#include "runtime/out_of_memory.h"

namespace tarry::compiled {
namespace {

// A checksum combines the hashes of pieces of this size, so that threads can share a blob.
constexpr int64_t kPieceBytes = 128 << 10;

uint64_t hash_of(const void* data, int64_t bytes) {
  return hash_bytes({static_cast<const char*>(data), static_cast<size_t>(bytes)});
}

std::string system_error() { return std::generic_category().message(errno); }

}  // namespace

uint64_t Header::checksum_of_the_rest() const { return hash_of(this, offsetof(Header, checksum)); }

uint64_t checksum_of(std::span<const std::byte> blob) {
  uint64_t checksum = 0;
  for (; std::ssize(blob) >= kPieceBytes; blob = blob.subspan(kPieceBytes))
    checksum = mix(checksum, hash_of(blob.data(), kPieceBytes));
  std::vector<std::byte> last(blob.begin(), blob.end());
  last.resize(padded_size(std::ssize(blob)));
  return last.empty() ? checksum : mix(checksum, hash_of(last.data(), std::ssize(last)));
}

std::shared_ptr<std::byte> map_pages(size_t bytes, int protection, int descriptor) {
  bytes = std::max<size_t>(bytes, 1);
  const int flags = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* const pages = mmap(nullptr, bytes, protection, flags, descriptor, 0);
  if (pages == MAP_FAILED && errno == ENOMEM)
    runtime::throw_out_of_memory(concat("It cannot map ", bytes, " bytes."));
  if (pages == MAP_FAILED) throw Error(Error::File, "it cannot be mapped: ", system_error());
  return {static_cast<std::byte*>(pages), [bytes](std::byte* start) { munmap(start, bytes); }};
}

File::Descriptor::~Descriptor() {
  if (number >= 0) close(number);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
File::File(const std::string& path)
    : descriptor_{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)} {
  struct stat status{};
  if (descriptor_.number < 0 || fstat(descriptor_.number, &status) != 0)
    throw Error(Error::File, system_error());
  if (S_ISDIR(status.st_mode))
    throw Error(Error::File, "it is a folder. `python -m tarry compile` makes a file of a bundle");
  if (!S_ISREG(status.st_mode)) throw Error(Error::File, "it is not a regular file");

  const Header header = read_header(status.st_size);
  const int64_t bytes = header.manifest.bytes;
  expect(bytes >= 0 && bytes % sizeof(int64_t) == 0 && bytes <= kMaxManifestBytes &&
             padded_size(bytes) <= header.file_bytes - kBlobAlignment,
         "its manifest's size is out of range");
  const int64_t manifest_offset = header.file_bytes - padded_size(bytes);
  std::vector<int64_t> words(padded_size(bytes) / sizeof(int64_t));
  read(words.data(), padded_size(bytes), manifest_offset);
  expect(checksum_of(std::as_bytes(std::span(words))) == header.manifest.checksum,
         "its manifest's checksum is wrong");
  manifest = decode_manifest(std::span(words).first(bytes / sizeof(int64_t)));

  int64_t offset = sizeof header;
  for (const Blob& blob : manifest.blobs) {
    offsets_.push_back(offset);
    offset += padded_size(blob.bytes);
    expect(offset <= manifest_offset, "a blob lies outside the file");
  }
  expect(offset == manifest_offset, "its blobs do not fill it");
  mapping_ = map_pages(header.file_bytes, PROT_READ, descriptor_.number);
}

void File::read(void* to, int64_t bytes, int64_t offset) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_.number, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) throw Error(Error::File, "it was truncated as it was read");
    if (count < 0 && errno != EINTR) throw Error(Error::File, system_error());
    done += std::max<ssize_t>(count, 0);
  }
}

Header File::read_header(int64_t file_bytes) const {
  Header header;
  read(&header, std::min<int64_t>(file_bytes, sizeof header), 0);
  if (header.magic != Header::kMagic) throw Error(Error::File, "it is not a compiled model");
  if (file_bytes < int64_t{sizeof header})
    throw Error(Error::File, "it is truncated: it has only ", file_bytes, " bytes");
  if (header.version > kFormatVersion) {
    throw Error(Error::File, "it has version ", header.version,
                " of the format, which is newer than this libtarry reads (", kFormatVersion, ')');
  }
  expect(header.version > 0 && header.checksum == header.checksum_of_the_rest(),
         "its header's checksum is wrong");
  if (file_bytes < header.file_bytes)
    throw Error(Error::File, "it is truncated: it has ", file_bytes, " of its ", header.file_bytes,
                " bytes");
  expect(file_bytes == header.file_bytes, "it has ", file_bytes, " bytes, and not ",
         header.file_bytes);
  return header;
}

void File::verify(const std::vector<BlobId>& blobs, const cpu::Threads& threads) const {
  struct Piece {
    int64_t offset;
    int64_t bytes;
    uint64_t hash = 0;
  };
  std::vector<Piece> pieces;
  for (const BlobId blob : blobs) {
    const int64_t bytes = padded_size(manifest.blobs[blob].bytes);
    for (int64_t start = 0; start < bytes; start += kPieceBytes)
      pieces.push_back({offsets_[blob] + start, std::min(kPieceBytes, bytes - start)});
  }
  constexpr double kWorkPerPiece = kPieceBytes / 8.0;
  cpu::run_ranges(threads, std::ssize(pieces), kWorkPerPiece, [&](int64_t start, int64_t end) {
    std::vector<std::byte> buffer(kPieceBytes);
    for (Piece& piece : std::span(pieces).subspan(start, end - start)) {
      read(buffer.data(), piece.bytes, piece.offset);
      piece.hash = hash_of(buffer.data(), piece.bytes);
    }
  });
  auto piece = pieces.begin();
  for (const BlobId blob : blobs) {
    uint64_t checksum = 0;
    for (int64_t left = cpu::ceil_div(manifest.blobs[blob].bytes, kPieceBytes); left > 0; --left)
      checksum = mix(checksum, piece++->hash);
    expect(checksum == manifest.blobs[blob].checksum, "the checksum of the ",
           manifest.blobs[blob].bytes, " bytes at offset ", offsets_[blob], " is wrong");
  }
}

}  // namespace tarry::compiled
