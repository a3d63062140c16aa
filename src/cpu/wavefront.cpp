// Places and distances are fractions of a sweep, so that sweeps of different shapes can be
// compared.
//
// Each thread takes a segment. A sweep keeps away from the segment's ends by its lag, so that no
// thread needs another's rows. The seams that this leaves are done afterwards.
#include "cpu/wavefront.h"

#include <algorithm>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kBandsInCache = 8;
// Seams find their rows cold, so they may be only this share of the whole.
constexpr double kMaxInSeams = 0.25;

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

int64_t extent(const RowLoop& loop, const RowLoop::Footprint& footprint) {
  return (loop.rows - 1) * footprint.stride + footprint.bytes;
}

// The furthest apart that rows of the two can be if their order matters.
double distance(const RowLoop& a, const RowLoop& b) {
  double most = 0;
  for (const RowLoop::Footprint& x : a.footprints) {
    for (const RowLoop::Footprint& y : b.footprints) {
      const int64_t low = std::max(x.start, y.start);
      const int64_t high = std::min(x.start + extent(a, x), y.start + extent(b, y));
      if (low >= high || !(x.writes || y.writes)) continue;
      if (x.stride == 0 || y.stride == 0) return 1;
      // The places of the rows that touch an address are linear in it, so the ends settle it.
      const int64_t x_length = a.rows * x.stride;
      const int64_t y_length = b.rows * y.stride;
      for (const int64_t address : {low, high}) {
        const double apart =
            ratio(address - x.start, x_length) - ratio(address - y.start, y_length);
        most = std::max({most, apart + ratio(y.bytes, y_length), ratio(x.bytes, x_length) - apart});
      }
    }
  }
  // The last term is for rounding.
  return most == 0 ? 0 : most + std::max(ratio(a.unit, a.rows), ratio(b.unit, b.rows)) + 1e-9;
}

void run_between(const RowLoop& loop, double from, double to) {
  const auto row_at = [&](double place) {
    const double units = std::max(place, 0.0) * ratio(loop.rows, loop.unit);
    return place >= 1 ? loop.rows : static_cast<int64_t>(units) * loop.unit;
  };
  if (row_at(from) < row_at(to)) loop.run_rows(row_at(from), row_at(to));
}

void run_wavefront(const Threads& threads, std::span<const RowLoop> loops,
                   std::span<const double> lags, double band) {
  const int64_t segments = threads.count();
  run_tasks(threads, segments, segments, [&](int64_t segment) {
    const double start = ratio(segment, segments);
    const double end = ratio(segment + 1, segments);
    const auto reached = [&](size_t s, int64_t bands) {
      return std::clamp(start + static_cast<double>(bands) * band - lags[s],
                        segment == 0 ? 0 : start + lags[s],
                        segment + 1 == segments ? 1 : end - lags[s]);
    };
    const auto bands = static_cast<int64_t>((end - start + std::ranges::max(lags)) / band) + 2;
    for (int64_t i = 0; i < bands; ++i) {
      for (size_t s = 0; s < loops.size(); ++s)
        run_between(loops[s], reached(s, i), reached(s, i + 1));
    }
  });
  if (segments == 1) return;
  run_tasks(threads, segments, segments - 1, [&](int64_t seam) {
    const double middle = ratio(seam + 1, segments);
    for (size_t s = 0; s < loops.size(); ++s)
      run_between(loops[s], middle - lags[s], middle + lags[s]);
  });
}

}  // namespace

bool outgrows_caches(const Threads& threads, int64_t bytes) {
  return bytes > 2 * cache_block_bytes() * threads.count();
}

void run_wavefronts(const Threads& threads, std::span<const RowLoop> loops) {
  while (!loops.empty()) {
    int64_t bytes = 1;
    for (const RowLoop::Footprint& footprint : loops[0].footprints)
      bytes = std::max(bytes, extent(loops[0], footprint));
    const double cached = std::min(1.0, ratio(cache_block_bytes(), bytes));
    const double most_lag = std::min(cached, kMaxInSeams / 2 / threads.count());

    std::vector<double> lags;
    for (const RowLoop& next : loops) {
      double lag = 0;
      for (size_t s = 0; s < lags.size(); ++s) {
        const double apart = distance(loops[s], next);
        if (apart > 0) lag = std::max(lag, lags[s] + apart);
      }
      // Rows that are too few or too long to share evenly are left to `run_whole`.
      if (lag > most_lag || ratio(next.unit, next.rows) > most_lag) break;
      lags.push_back(lag);
    }
    lags.size() > 1 ? run_wavefront(threads, loops.first(lags.size()), lags, cached / kBandsInCache)
                    : loops[0].run_whole();
    loops = loops.subspan(std::max<size_t>(lags.size(), 1));
  }
}

}  // namespace tarry::cpu
