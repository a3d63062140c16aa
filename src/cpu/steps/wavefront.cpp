// A place in a loop is a fraction from 0 to 1 of its rows, so that loops of different shapes can be
// compared. A loop's lag is how far it must stay behind the first loop, so that it reads nothing
// before it is written, and overwrites nothing before it is read.
//
// Each thread takes one segment of the places. Each loop stays its lag away from the borders
// between segments, so that no thread needs another's rows. The seams that this leaves around the
// borders are done afterwards.
#include "cpu/steps/wavefront.h"

#include <algorithm>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

// A band is this small a part of a cache block, since several arrays and loops share the cache.
constexpr int64_t kBandsInCache = 8;
// A seam's rows have left the cache, so seams may be at most this share of all the rows.
constexpr double kMaxInSeams = 0.25;
// Covers the rounding of places, which are doubles.
constexpr double kRoundingMargin = 1e-9;

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

// In bytes, over all the rows.
int64_t extent(const RowLoop& loop, const RowLoop::Footprint& footprint) {
  return (loop.rows - 1) * footprint.stride + footprint.bytes;
}

// The greatest distance between a row of `a` and a row of `b` that depend on each other, because
// one writes memory that the other uses. It is 0 if there are no such rows.
double distance(const RowLoop& a, const RowLoop& b) {
  double most = 0;
  for (const RowLoop::Footprint& x : a.footprints) {
    for (const RowLoop::Footprint& y : b.footprints) {
      const int64_t low = std::max(x.start, y.start);
      const int64_t high = std::min(x.start + extent(a, x), y.start + extent(b, y));
      if (low >= high || !(x.writes || y.writes)) continue;
      if (x.stride == 0 || y.stride == 0) return 1;
      // The place of the row that uses an address is linear in that address. So the distance is
      // greatest at one end of the overlap.
      const int64_t x_length = a.rows * x.stride;
      const int64_t y_length = b.rows * y.stride;
      for (const int64_t address : {low, high}) {
        const double apart =
            ratio(address - x.start, x_length) - ratio(address - y.start, y_length);
        most = std::max({most, apart + ratio(y.bytes, y_length), ratio(x.bytes, x_length) - apart});
      }
    }
  }
  // Ranges of rows are rounded to whole units, which can move one by up to a unit.
  return most == 0
             ? 0
             : most + std::max(ratio(a.unit, a.rows), ratio(b.unit, b.rows)) + kRoundingMargin;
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
    // How far loop `s` has got after this many bands.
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
    // The share of its largest array that stays in the cache.
    const double cached = std::min(1.0, ratio(cache_block_bytes(), bytes));
    const double most_lag = std::min(cached, kMaxInSeams / 2 / threads.count());

    std::vector<double> lags;
    for (const RowLoop& next : loops) {
      double lag = 0;
      for (size_t s = 0; s < lags.size(); ++s) {
        const double apart = distance(loops[s], next);
        if (apart > 0) lag = std::max(lag, lags[s] + apart);
      }
      // The wavefront ends before a loop that would lag too far, or whose rows are too coarse.
      if (lag > most_lag || ratio(next.unit, next.rows) > most_lag) break;
      lags.push_back(lag);
    }
    if (lags.size() > 1) {
      run_wavefront(threads, loops.first(lags.size()), lags, cached / kBandsInCache);
    } else {
      loops[0].run_whole();
    }
    loops = loops.subspan(std::max<size_t>(lags.size(), 1));
  }
}

}  // namespace tarry::cpu
