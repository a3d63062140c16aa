// Places and distances are fractions of a sweep, so that sweeps of different shapes can be
// compared.
//
// Each thread takes a segment. A sweep keeps away from the segment's ends by its lag, so that no
// thread needs another's rows. The seams that this leaves are done afterwards.
#include "cpu/waves.h"

#include <algorithm>

#include "cpu/support/blocks.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

constexpr int64_t kBandsInCache = 8;
// Seams find their rows cold, so they may be only this share of the whole.
constexpr double kMaxInSeams = 0.25;

double ratio(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

int64_t extent(const Sweep& sweep, const Sweep::Touch& touch) {
  return (sweep.rows - 1) * touch.stride + touch.bytes;
}

// The furthest apart that rows of the two can be if their order matters.
double distance(const Sweep& a, const Sweep& b) {
  double most = 0;
  for (const Sweep::Touch& x : a.touches) {
    for (const Sweep::Touch& y : b.touches) {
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

void run_between(const Sweep& sweep, double from, double to) {
  const auto row_at = [&](double place) {
    const double units = std::max(place, 0.0) * ratio(sweep.rows, sweep.unit);
    return place >= 1 ? sweep.rows : static_cast<int64_t>(units) * sweep.unit;
  };
  if (row_at(from) < row_at(to)) sweep.run_rows(row_at(from), row_at(to));
}

void run_wave(const Threads& threads, std::span<const Sweep> sweeps, std::span<const double> lags,
              double band) {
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
      for (size_t s = 0; s < sweeps.size(); ++s)
        run_between(sweeps[s], reached(s, i), reached(s, i + 1));
    }
  });
  if (segments == 1) return;
  run_tasks(threads, segments, segments - 1, [&](int64_t seam) {
    const double middle = ratio(seam + 1, segments);
    for (size_t s = 0; s < sweeps.size(); ++s)
      run_between(sweeps[s], middle - lags[s], middle + lags[s]);
  });
}

}  // namespace

bool outgrows_caches(const Threads& threads, int64_t bytes) {
  return bytes > 2 * block_bytes() * threads.count();
}

void run_in_waves(const Threads& threads, std::span<const Sweep> sweeps) {
  while (!sweeps.empty()) {
    int64_t bytes = 1;
    for (const Sweep::Touch& touch : sweeps[0].touches)
      bytes = std::max(bytes, extent(sweeps[0], touch));
    const double cached = std::min(1.0, ratio(block_bytes(), bytes));
    const double most_lag = std::min(cached, kMaxInSeams / 2 / threads.count());

    std::vector<double> lags;
    for (const Sweep& next : sweeps) {
      double lag = 0;
      for (size_t s = 0; s < lags.size(); ++s) {
        const double apart = distance(sweeps[s], next);
        if (apart > 0) lag = std::max(lag, lags[s] + apart);
      }
      // Rows that are too few or too long to share evenly are left to `run_whole`.
      if (lag > most_lag || ratio(next.unit, next.rows) > most_lag) break;
      lags.push_back(lag);
    }
    lags.size() > 1 ? run_wave(threads, sweeps.first(lags.size()), lags, cached / kBandsInCache)
                    : sweeps[0].run_whole();
    sweeps = sweeps.subspan(std::max<size_t>(lags.size(), 1));
  }
}

}  // namespace tarry::cpu
