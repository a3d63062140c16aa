// What a compiled model's file says of itself. All that is large lies in blobs, which it names by
// number. docs/compiled-models.md describes the file.
#pragma once

#include "compiled/formulas.h"

namespace tarry::compiled {

using BlobId = int;
inline constexpr BlobId kNoBlob = -1;

inline constexpr size_t kMaxRank = 16;
inline constexpr size_t kMaxSymbols = 6;
inline constexpr int64_t kMaxArrayBytes = int64_t{1} << 48;

struct Blob {
  int64_t bytes = 0;
  uint64_t checksum = 0;
};

// A dynamic size. The arguments' dimensions give it its value.
struct Symbol {
  int64_t least = 0;
  int64_t most = 0;
};

// It is `scale * symbol + offset`, or else `formula`, or else just `offset`.
struct Dimension {
  int symbol = -1;
  int64_t scale = 1;
  int64_t offset = 0;
  FormulaId formula = -1;

  bool is_dynamic() const { return symbol >= 0 || formula >= 0; }
};

struct Parameter {
  std::string name;
  ir::DType dtype = ir::DType::F32;
  std::vector<Dimension> shape;
  std::optional<Dimension> value;  // of an int64 of rank 0 that stands for a dynamic integer
  bool is_written = false;
};

struct Result {
  std::string name;
  ir::DType dtype = ir::DType::F32;
  ir::Dims shape;  // with -1 for each dimension that depends on the arguments
};

// What exporting assumed of the sizes, besides their ranges.
struct Condition {
  std::string text;
  FormulaId formula = -1;
};

// The memory of a parameter, a buffer or a constant of the module.
struct Array {
  int64_t bytes = 0;
  bool is_written = false;
  bool is_zeros = false;
};

// A range of the values of one of the manifest's formulas.
struct Bound {
  FormulaId formula = -1;
  int64_t least = 0;
  int64_t most = 0;
};

// A word of a plan that depends on the sizes.
struct Patch {
  int word = 0;
  FormulaId formula = -1;  // one of the variant's
};

// Where a kernel's function starts in the machine code.
struct KernelEntry {
  int64_t offset = 0;
  int64_t without_scratch = -1;  // for sizes at which a row does not fit
};

struct PackedCopy {
  std::vector<int64_t> key;
  BlobId blob = kNoBlob;
};

// The packed weights of the matmuls and convolutions that read the same arrays in the same way.
struct StoredWeights {
  std::vector<PackedCopy> copies;
  bool serve_every_size = false;
};

// The program for the sizes within some bounds.
struct Variant {
  std::vector<Bound> bounds;
  std::string refusal;  // if not empty: why these sizes have no program
  BlobId plan = kNoBlob;
  std::vector<Formula> formulas;
  std::vector<Patch> patches;
  std::vector<KernelEntry> kernels;
  std::vector<int> weights;  // by routine call, in order: one of the build's, or -1
};

struct CodeSymbol {
  std::string name;
  int64_t offset = 0;
};

// All that is particular to one kind of processor.
struct Build {
  std::string target;
  BlobId code = kNoBlob;
  std::vector<CodeSymbol> routines;  // the functions that routines call
  std::vector<CodeSymbol> imports;   // where the code wants the addresses of C's functions
  std::vector<BlobId> arrays;        // none for one that is zeros, unused, or only stored packed
  std::vector<StoredWeights> weights;
  std::vector<Variant> variants;  // the first whose bounds hold is used
};

struct Manifest {
  std::vector<Blob> blobs;
  std::vector<Symbol> symbols;
  std::vector<Formula> formulas;
  std::vector<Condition> conditions;
  std::vector<Parameter> parameters;
  std::vector<Result> results;
  std::vector<Array> arrays;
  std::vector<Build> builds;
};

std::vector<int64_t> encode(const Manifest& manifest);
// Checks every index and size in it against the others.
Manifest decode_manifest(std::span<const int64_t> words);

}  // namespace tarry::compiled
