#include "compiled/manifest.h"

#include <algorithm>

#include "compiled/archive.h"

namespace tarry::compiled {

template <class A>
void fields(A& archive, Blob& x) {
  archive(x.bytes, x.checksum);
}
template <class A>
void fields(A& archive, Symbol& x) {
  archive(x.least, x.most);
}
template <class A>
void fields(A& archive, Formula& x) {
  archive(x.function, x.operands, x.constant);
}
template <class A>
void fields(A& archive, Dimension& x) {
  archive(x.symbol, x.scale, x.offset, x.formula);
}
template <class A>
void fields(A& archive, Parameter& x) {
  archive.enumerator(x.dtype, ir::DType::F64);
  archive(x.name, x.shape, x.value, x.is_written);
}
template <class A>
void fields(A& archive, Result& x) {
  archive.enumerator(x.dtype, ir::DType::F64);
  archive(x.name, x.shape);
}
template <class A>
void fields(A& archive, Condition& x) {
  archive(x.text, x.formula);
}
template <class A>
void fields(A& archive, Array& x) {
  archive(x.bytes, x.is_written, x.is_zeros);
}
template <class A>
void fields(A& archive, Bound& x) {
  archive(x.formula, x.least, x.most);
}
template <class A>
void fields(A& archive, Patch& x) {
  archive(x.word, x.formula);
}
template <class A>
void fields(A& archive, KernelEntry& x) {
  archive(x.offset, x.without_scratch);
}
template <class A>
void fields(A& archive, PackedCopy& x) {
  archive(x.key, x.blob);
}
template <class A>
void fields(A& archive, StoredWeights& x) {
  archive(x.copies, x.serve_every_size);
}
template <class A>
void fields(A& archive, Variant& x) {
  archive(x.bounds, x.refusal, x.plan, x.formulas, x.patches, x.kernels, x.weights);
}
template <class A>
void fields(A& archive, CodeSymbol& x) {
  archive(x.name, x.offset);
}
template <class A>
void fields(A& archive, Build& x) {
  archive(x.target, x.code, x.routines, x.imports, x.arrays, x.weights, x.variants);
}
template <class A>
void fields(A& archive, Manifest& x) {
  archive(x.blobs, x.symbols, x.formulas, x.conditions, x.parameters, x.results, x.arrays,
          x.builds);
}

namespace {

bool is_size(int64_t x) { return x >= 0 && x <= kMaxArrayBytes; }

class ManifestChecker {
 public:
  explicit ManifestChecker(const Manifest& manifest) : m_(manifest) {}

  void run() const {
    expect(m_.symbols.size() <= kMaxSymbols, "it has too many dynamic sizes");
    for (const Blob& blob : m_.blobs) expect(is_size(blob.bytes), "a blob's size is out of range");
    for (const Array& array : m_.arrays) expect(is_size(array.bytes), "an array is too large");
    for (const Symbol& symbol : m_.symbols)
      expect(is_size(symbol.least) && is_size(symbol.most), "a size's range is out of range");
    for (const Condition& condition : m_.conditions)
      expect_index(condition.formula, m_.formulas, "a formula");
    for (const Parameter& parameter : m_.parameters) {
      expect(parameter.shape.size() <= kMaxRank, "an input has too many dimensions");
      for (const Dimension& dimension : parameter.shape) check(dimension);
      if (!parameter.value) continue;
      expect(parameter.shape.empty() && parameter.dtype == ir::DType::I64, "a size is no integer");
      check(*parameter.value);
    }
    for (const Result& result : m_.results)
      expect(result.shape.size() <= kMaxRank, "an output has too many dimensions");
    for (const Build& build : m_.builds) check(build);
  }

 private:
  int64_t bytes_of(BlobId blob) const {
    expect_index(blob, m_.blobs, "a blob");
    return m_.blobs[blob].bytes;
  }

  void check(const Dimension& x) const {
    if (x.symbol != -1) expect_index(x.symbol, m_.symbols, "a dynamic size");
    if (x.formula != -1) expect_index(x.formula, m_.formulas, "a formula");
    expect(x.scale > 0 && is_size(x.scale) && x.offset >= -kMaxArrayBytes &&
               x.offset <= kMaxArrayBytes,
           "a dimension is out of range");
  }

  void check(const Build& build) const {
    const auto expect_in_code = [&, code = bytes_of(build.code)](int64_t offset, int64_t bytes) {
      expect(offset >= 0 && offset <= code - bytes, "an offset lies outside the machine code");
    };
    for (const CodeSymbol& symbol : build.routines) expect_in_code(symbol.offset, 1);
    for (const CodeSymbol& symbol : build.imports) expect_in_code(symbol.offset, sizeof(void*));
    expect(build.arrays.size() == m_.arrays.size(), "a target lacks some arrays");
    for (size_t i = 0; i < build.arrays.size(); ++i) {
      expect(build.arrays[i] == kNoBlob || bytes_of(build.arrays[i]) == m_.arrays[i].bytes,
             "an array and its blob differ in size");
    }
    for (const StoredWeights& weights : build.weights) {
      for (const PackedCopy& copy : weights.copies) bytes_of(copy.blob);
    }
    for (const Variant& variant : build.variants) {
      for (const Bound& bound : variant.bounds)
        expect_index(bound.formula, m_.formulas, "a formula");
      if (!variant.refusal.empty()) continue;
      const int64_t words = bytes_of(variant.plan) / int64_t{sizeof(int64_t)};
      for (const Patch& patch : variant.patches) {
        expect(patch.word >= 0 && patch.word < words, "an offset lies outside its plan");
        expect_index(patch.formula, variant.formulas, "a formula");
      }
      for (const KernelEntry& kernel : variant.kernels) {
        expect_in_code(kernel.offset, 1);
        if (kernel.without_scratch != -1) expect_in_code(kernel.without_scratch, 1);
      }
      for (const int weights : variant.weights) {
        if (weights != -1) expect_index(weights, build.weights, "packed weights");
      }
    }
  }

  const Manifest& m_;
};

}  // namespace

std::vector<int64_t> encode(const Manifest& manifest) {
  ArchiveWriter writer;
  writer(manifest);
  return std::move(writer.words);
}

Manifest decode_manifest(std::span<const int64_t> words) {
  Manifest manifest;
  ArchiveReader reader(words);
  reader(manifest);
  reader.finish();
  ManifestChecker(manifest).run();
  return manifest;
}

}  // namespace tarry::compiled
