// libFuzzer's target for the loader. It runs no model, since a file's machine code is trusted.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "compiled/arguments.h"
#include "compiled/model.h"
#include "cpu/steps/grouping.h"
#include "cpu/steps/inspect.h"
#include "runtime/out_of_memory.h"

namespace tarry::compiled {
namespace {

// Otherwise nearly every mutation would stop at a checksum.
void mend_checksums(std::vector<std::byte>& file) {
  Header header;
  if (file.size() < sizeof header) return;
  std::memcpy(&header, file.data(), sizeof header);
  header.file_bytes = std::ssize(file);
  const int64_t bytes = header.manifest.bytes;
  if (bytes > 0 && bytes < header.file_bytes &&
      padded_size(bytes) <= header.file_bytes - kBlobAlignment) {
    const std::span<std::byte> stored = std::span(file).last(padded_size(bytes));
    std::vector<int64_t> words(stored.size() / sizeof(int64_t));
    std::memcpy(words.data(), stored.data(), stored.size());
    // The manifest starts with the number of blobs, and then each one's size and checksum.
    std::span<const std::byte> rest = std::span(file).subspan(sizeof header);
    for (int64_t i = 0; i < words[0] && 2 * i + 2 < std::ssize(words); ++i) {
      const int64_t size = words[2 * i + 1];
      if (size < 0 || size > std::ssize(rest) - kBlobAlignment) break;
      words[2 * i + 2] = static_cast<int64_t>(checksum_of(rest.first(padded_size(size))));
      rest = rest.subspan(padded_size(size));
    }
    std::memcpy(stored.data(), words.data(), stored.size());
    header.manifest.checksum = checksum_of(stored);
  }
  header.checksum = header.checksum_of_the_rest();
  std::memcpy(file.data(), &header, sizeof header);
}

template <class Work>
bool succeeds(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error&) {
    return false;
  } catch (const InternalError&) {
    return false;
  } catch (const runtime::OutOfMemory&) {
    return false;
  }
}

void plan_each_variant(const Model& model) {
  const Manifest& manifest = model.manifest();
  const ThreadPool threads(2);
  for (size_t v = 0; v < model.build().variants.size(); ++v) {
    const Variant& variant = model.build().variants[v];
    std::vector<int64_t> sizes(manifest.symbols.size());
    for (size_t i = 0; i < std::min(sizes.size(), variant.bounds.size()); ++i)
      sizes[i] = variant.bounds[i].most;
    succeeds([&] {
      if (!variant.refusal.empty()) return;
      Plan plan = model.plan_of(v, sizes);
      pack_arena(plan.allocations, plan.list.steps.size());
      form_wavefronts(plan.list.steps, plan.allocations, threads);
      verify(plan.list, plan.allocations);
    });
  }
}

void check_some_arguments(const Manifest& manifest) {
  int64_t integer = 2;
  std::vector<TensorView> arguments;
  for (const Parameter& parameter : manifest.parameters) {
    TensorView& x = arguments.emplace_back(
        TensorView{{parameter.dtype}, reinterpret_cast<std::byte*>(&integer)});
    for (const Dimension& dimension : parameter.shape)
      x.type.shape.push_back(range_of(dimension, manifest).first);
  }
  solve_for_sizes(manifest, Formulas(manifest.formulas), dynamic_dimensions(manifest, arguments));
}

bool loads(std::span<const std::byte> file) {
  const int descriptor = memfd_create("model", 0);
  ensure(write(descriptor, file.data(), file.size()) == std::ssize(file),
         "the file cannot be written");
  const bool has_loaded = succeeds([&] {
    const Model model(concat("/proc/self/fd/", descriptor), 1);
    plan_each_variant(model);
    succeeds([&] { check_some_arguments(model.manifest()); });
  });
  close(descriptor);
  return has_loaded;
}

bool loads_once_mended(std::span<const std::byte> given) {
  loads(given);
  std::vector<std::byte> file(given.begin(), given.end());
  mend_checksums(file);
  return loads(file);
}

}  // namespace
}  // namespace tarry::compiled

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tarry::compiled::loads_once_mended(std::as_bytes(std::span(data, size)));
  return 0;
}

#ifndef TARRY_LIBFUZZER
#include <fstream>
#include <iostream>
#include <random>

// For a compiler that has no libFuzzer: `fuzz_loader FILE COUNT` changes random words of the file,
// and prints how many of the results loaded.
int main(int, char** arguments) {
  std::ifstream file(arguments[1], std::ios::binary);
  std::vector<int64_t> original;
  for (int64_t word = 0; file.read(reinterpret_cast<char*>(&word), sizeof word);)
    original.push_back(word);
  std::mt19937_64 random(original.size());
  int loaded = 0;
  for (int left = std::stoi(arguments[2]); left > 0; --left) {
    std::vector<int64_t> words = original;
    // Indices and sizes are small, unlike weights and code.
    for (int changes = 1 + left % 3; changes > 0;) {
      int64_t& word = words[random() % words.size()];
      if (word < -3 || word > INT32_MAX) continue;
      const std::array<int64_t, 8> values{word - 1, word + 1,  -1,        0,
                                          64,       INT32_MAX, INT64_MAX, INT64_MIN};
      word = values[random() % values.size()];
      --changes;
    }
    loaded += tarry::compiled::loads_once_mended(std::as_bytes(std::span(words))) ? 1 : 0;
  }
  std::cout << loaded << '\n';
}
#endif
