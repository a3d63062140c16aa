// Compiles an exported model ahead of time, to the file that src/compiled runs. For each target:
//   regions.h        divides the dynamic sizes among a few plans, which planning.h makes;
//   code_builder.h   compiles their kernels, and linker.h joins those;
//   weight_packer.h  packs their weights;
//   file_writer.h    writes it all.
#pragma once

#include "aot/planning.h"
#include "aot/size_space.h"
#include "cpu/support/targets.h"
#include "runtime/disk_cache.h"

namespace tarry::aot {

struct ExportedModel {
  // With its symbols, formulas, conditions and parameters, and the names of its results.
  compiled::Manifest manifest;
  std::vector<compiled::FormulaId> hints;  // see SizeSpace
  Sizes example;
  std::vector<std::span<const std::byte>> state;
  std::function<RecordedModel(const Sizes&)> record;  // may throw Refusal
  std::function<std::string(const Sizes&)> describe;  // for messages
};

struct Toolchain {
  struct Target {
    const cpu::NamedTarget& named;
    cpu::Jit& jit;
  };

  std::vector<Target> targets;
  cpu::Jit& host;
  runtime::DiskCache& disk;
  const cpu::Threads& threads;
  trace::Frontend& frontend;
};

// Writes to an empty file. Throws Refusal. Returns warnings of sizes that have no program.
std::vector<std::string> compile(ExportedModel model, const Toolchain& tools, int descriptor);

}  // namespace tarry::aot
