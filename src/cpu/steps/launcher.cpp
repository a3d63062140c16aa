#include "cpu/steps/launcher.h"

#include <algorithm>

namespace tarry::cpu {
namespace {

// In vectors. A shorter row does not repay the extra call that aligns it.
constexpr int64_t kLongRow = 16;
// A shorter row's cache lines stay until the next row, even if each element has its own.
constexpr int64_t kLongTransposedRow = 128;
constexpr int64_t kLineElements = 16;
// Skipping a shorter range costs more than copying it.
constexpr int64_t kShortRangeBytes = 256;

// A row of the wavefront is one index of the outermost axis.
RowLoop::Footprint footprint_of(const Launch& launch, const Pattern& pattern, int argument,
                                ir::DType dtype, bool writes) {
  const auto stride = [&](size_t axis) { return stride_in(launch, pattern[axis]); };
  int64_t span = 1;
  for (size_t a = 1; a < pattern.size(); ++a) span += (launch.extents[a] - 1) * stride(a);
  return {argument, span * size_of(dtype), stride(0) * size_of(dtype), writes};
}

std::vector<RowLoop::Footprint> footprints_of(const Kernel& kernel, const Launch& launch) {
  std::vector<RowLoop::Footprint> footprints;
  for (const Instruction& i : kernel.body) {
    if (i.kind == Term::Load)
      footprints.push_back(
          footprint_of(launch, kernel.patterns[i.pattern], i.argument, i.dtype, false));
  }
  for (const Kernel::Store& store : kernel.stores) {
    footprints.push_back(footprint_of(launch, kernel.patterns[store.pattern], store.argument,
                                      kernel.body[store.instruction].dtype, true));
  }
  return footprints;
}

// A vector that crosses a cache line costs two accesses. If every row of the last store starts at
// the same offset within a vector, peeling the same few elements off each row aligns them all.
// Returns that store's element size if so, and otherwise 0.
int size_to_align(const Kernel& kernel, const Launch& launch) {
  const Kernel::Store& store = kernel.stores.back();
  const Pattern& pattern = kernel.patterns[store.pattern];
  const int axis = kernel.vector_axis;
  if (axis == 0 || axis + 1 != kernel.axes || kernel.row_axes != kernel.axes ||
      pattern[axis] != kUnitStride || launch.extents[axis] < kLongRow * kernel.lanes) {
    return 0;
  }
  const auto keeps_alignment = [&](int code) {
    return code < 0 || launch.arguments[code] % kernel.lanes == 0;
  };
  return std::ranges::all_of(pattern, keeps_alignment)
             ? size_of(kernel.body[store.instruction].dtype)
             : 0;
}

// Whether it has no reduction, and an array that the vectors cross lies along a long outer axis.
bool transposes(const Kernel& kernel, const Launch& launch) {
  const int inner = kernel.vector_axis;
  if (kernel.row_axes != kernel.axes || launch.extents[inner] < kLongTransposedRow) return false;
  return std::ranges::any_of(kernel.patterns, [&](const Pattern& pattern) {
    const auto stride = [&](int axis) {
      return pattern[axis] < 0 ? 0 : launch.arguments[pattern[axis]];
    };
    for (int a = 0; a < inner && stride(inner) >= kLineElements; ++a) {
      if (stride(a) == 1 && launch.extents[a] >= kLineElements) return true;
    }
    return false;
  });
}

int64_t as_integer(const std::byte* address) { return reinterpret_cast<int64_t>(address); }

}  // namespace

Launcher::Launcher(const Threads& threads, int number, const Kernel& kernel, Launch given,
                   std::vector<Address> addresses)
    : kernel(number),
      launch(std::move(given)),
      addresses(std::move(addresses)),
      grid{launch.extents, kernel.row_axes, kernel.vector_axis,
           kernel.lanes,   launch.work,     transposes(kernel, launch)} {
  for (const Launch::Pointer& pointer : launch.pointers)
    is_stored.push_back(
        std::ranges::count(kernel.stores, pointer.argument, &Kernel::Store::argument) > 0);
  constexpr int64_t kWidestElement = 8;
  if (grid.transposes || !outgrows_caches(threads, ir::product(launch.extents) * kWidestElement))
    return;
  // What a gather reads is not known until it runs.
  if (std::ranges::count(kernel.body, Term::Gather, &Instruction::kind) > 0) return;
  footprints = footprints_of(kernel, launch);
  const auto is_large = [&](const RowLoop::Footprint& footprint) {
    return outgrows_caches(threads, footprint.stride * launch.extents[0]);
  };
  if (std::ranges::none_of(footprints, is_large)) footprints.clear();
  aligned_size = size_to_align(kernel, launch);
}

std::vector<AllocationId> Launcher::allocations(bool stored) const {
  std::vector<AllocationId> found;
  for (size_t i = 0; i < addresses.size(); ++i) {
    if (is_stored[i] == stored) found.push_back(addresses[i].allocation);
  }
  return found;
}

KernelFunction Launcher::fill(std::vector<int64_t>& arguments, const Run& run) const {
  arguments = launch.arguments;
  for (size_t i = 0; i < addresses.size(); ++i)
    arguments[launch.pointers[i].argument] = as_integer(addresses[i].in(run));
  for (const auto& [index, scalar] : launch.scalars) arguments[index] = run.runtime_scalars[scalar];
  return run.code.kernels[specialised >= 0 && guards.hold(arguments) ? specialised : kernel]
      .function;
}

void Launcher::operator()(Run& run) const {
  const KernelFunction function = fill(run.arguments, run);
  run_kernel(run.threads, function, grid, run.arguments.data());
}

RowLoop Launcher::row_loop(Run& run) const {
  std::vector<int64_t> arguments;
  const KernelFunction function = fill(arguments, run);
  RowLoop row_loop{grid.extents[0], grid.vector_axis == 0 ? grid.lanes : 1, footprints};
  for (RowLoop::Footprint& footprint : row_loop.footprints)
    footprint.start = arguments[footprint.start];
  const int64_t vector_bytes = int64_t{grid.lanes} * aligned_size;
  const int64_t peeled =
      aligned_size == 0 ? 0
                        : (-row_loop.footprints.back().start & (vector_bytes - 1)) / aligned_size;
  row_loop.run_rows = [this, function, peeled, arguments = std::move(arguments)](int64_t start,
                                                                                 int64_t end) {
    run_rows(function, grid, arguments.data(), start, end, peeled);
  };
  row_loop.run_whole = [this, &run] { (*this)(run); };
  return row_loop;
}

// An epilogue has no reduction, and so needs no scratch.
void LaunchedEpilogue::run(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
  const std::array bounds{row, row + rows, column, column + columns};
  function_(arguments_.data(), bounds.data(), nullptr);
  if (!has_run_.load(std::memory_order_relaxed)) has_run_ = true;
}

ByteRanges CopyUnwritten::skipped(const Run& run) const {
  const ByteRanges ranges = replaced.in(run);
  const bool is_mostly_replaced = 2 * ranges.count() * ranges.length() >= bytes;
  return is_mostly_replaced && ranges.length() >= kShortRangeBytes ? ranges : ByteRanges();
}

void CopyUnwritten::operator()(Run& run) const {
  const ByteRanges ranges = skipped(run);
  if (ranges.count() == 0)
    return copy_bytes(run.threads, run.addresses[from], run.addresses[to], bytes);
  ranges.copy_around(run.addresses[from], run.addresses[to], 0, bytes);
}

// As a loop, it has a row for each byte.
RowLoop CopyUnwritten::row_loop(Run& run) const {
  return {
      bytes,
      1,
      {{as_integer(run.addresses[from]), 1, 1, false}, {as_integer(run.addresses[to]), 1, 1, true}},
      [ranges = skipped(run), source = run.addresses[from], target = run.addresses[to]](
          int64_t start, int64_t end) { ranges.copy_around(source, target, start, end); },
      [this, &run] { (*this)(run); }};
}

}  // namespace tarry::cpu
