#include "cpu/ops/conv/winograd_transforms.h"

#include <cmath>
#include <cstddef>
#include <limits>

namespace tarry::cpu {
namespace {

using TransformCall = WinogradTransforms::TransformCall;
using Patches = WinogradTransforms::Patches;
template <class T>
using Table = std::vector<std::vector<T>>;

// A result is doubtful if it is smaller than this share of the terms that cancelled to give it.
// That is 64 times float32's unit roundoff, since each term is itself a long, rounded sum.
constexpr double kRoundingErrorShare = 0x1p-18;

// What a transform does besides changing the basis.
enum class Extra : uint8_t { None, CountHoles, AddBias, MarkDoubtful };

template <class T>
Table<T> transposed(const Table<T>& x) {
  Table<T> y(x[0].size());
  for (const std::vector<T>& row : x) {
    for (size_t j = 0; j < row.size(); ++j) y[j].push_back(row[j]);
  }
  return y;
}

// LLVM turns the products with 1 and -1 into sums and differences.
Table<Reg> times(RoutineEmitter& e, const Table<double>& m, const Table<Reg>& x) {
  Table<Reg> y(m.size());
  for (size_t i = 0; i < m.size(); ++i) {
    for (size_t j = 0; j < x[0].size(); ++j) {
      Reg sum;
      for (size_t k = 0; k < x.size(); ++k) {
        if (m[i][k] == 0) continue;
        const Reg factor = e.constant(m[i][k]);
        sum = sum ? e.intrinsic("fmuladd", {x[k][j], factor, sum}) : e.op("fmul", x[k][j], factor);
      }
      y[i].push_back(sum);
    }
  }
  return y;
}

// m x m', row by row.
std::vector<Reg> change_basis(RoutineEmitter& e, const Table<double>& m, const Table<Reg>& x) {
  std::vector<Reg> y;
  for (const std::vector<Reg>& row : transposed(times(e, m, transposed(times(e, m, x)))))
    y.insert(y.end(), row.begin(), row.end());
  return y;
}

// The addresses of one vector of channels in patch `n`. `side` is the offset of a Patches in Call.
Table<Reg> addresses(RoutineEmitter& e, size_t side, size_t size, const Reg& n,
                     const Reg& channel) {
  const Reg start =
      e.at(e.at(e.pointer(side), n, e.number(side + offsetof(Patches, next))), channel);
  Table<Reg> all(size);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    const Reg row = e.at(start, integer(i), e.number(side + offsetof(Patches, down)));
    for (int64_t j = 0; j < std::ssize(all); ++j)
      all[i].push_back(e.at(row, integer(j), e.number(side + offsetof(Patches, across))));
  }
  return all;
}

Reg count_holes(RoutineEmitter& e, const Table<Reg>& filter) {
  Reg zeros = e.constant(0);
  for (const std::vector<Reg>& row : filter) {
    for (const Reg& tap : row) {
      zeros = e.select(e.compare("fcmp oeq", tap, e.constant(0)),
                       e.op("fadd", zeros, e.constant(1)), zeros);
    }
  }
  const Reg taps = e.constant(static_cast<double>(filter.size() * filter.size()));
  return e.select(e.compare("fcmp oeq", zeros, taps), e.constant(0), zeros);
}

// The same change of basis on magnitudes gives the size of the terms behind each result.
void mark_doubtful(RoutineEmitter& e, Table<double> m, Table<Reg> x, std::vector<Reg>& y) {
  for (std::vector<double>& row : m) {
    for (double& factor : row) factor = std::abs(factor);
  }
  for (std::vector<Reg>& row : x) {
    for (Reg& term : row) term = e.intrinsic("fabs", {term});
  }
  const std::vector<Reg> terms = change_basis(e, m, x);
  for (size_t i = 0; i < y.size(); ++i) {
    const Reg error = e.op("fmul", terms[i], e.constant(kRoundingErrorShare));
    const Reg is_doubtful = e.op("and", e.compare("fcmp olt", e.intrinsic("fabs", {y[i]}), error),
                                 e.compare("fcmp une", y[i], e.constant(0)));
    y[i] = e.select(is_doubtful, e.constant(std::numeric_limits<double>::quiet_NaN()), y[i]);
  }
}

// Zero in the lanes where all the values are finite, and NaN in the rest.
Reg nan_unless_finite(RoutineEmitter& e, const std::vector<Reg>& values) {
  Reg total = e.constant(-0.0);
  for (const Reg& value : values) total = e.op("fadd", total, value);
  return e.op("fmul", total, e.constant(0));
}

void emit_transform(RoutineEmitter& e, const Table<double>& m, Extra extra) {
  const Writer::Variable findings = e.variable(e.constant(0));
  const auto note = [&](const Reg& x) { e.set(findings, e.op("fadd", e.get(findings), x)); };
  const auto transform_patch = [&](const Reg& n, const Reg& channel) {
    Table<Reg> x = addresses(e, offsetof(TransformCall, from), m[0].size(), n, channel);
    for (std::vector<Reg>& row : x) {
      for (Reg& element : row) element = e.vector(element);
    }
    std::vector<Reg> y = change_basis(e, m, x);
    if (extra == Extra::CountHoles) note(count_holes(e, x));
    if (extra == Extra::MarkDoubtful) mark_doubtful(e, m, x, y);
    if (extra == Extra::MarkDoubtful || extra == Extra::AddBias) note(nan_unless_finite(e, y));
    if (extra == Extra::AddBias) {
      const Reg bias = e.vector(e.at(e.pointer(offsetof(TransformCall, bias)), channel));
      for (Reg& element : y) element = e.op("fadd", element, bias);
    }
    const Table<Reg> targets = addresses(e, offsetof(TransformCall, to), m.size(), n, channel);
    for (size_t i = 0; i < y.size(); ++i) e.store(targets[i / m.size()][i % m.size()], y[i]);
  };
  e.loop(integer(0), e.number(offsetof(TransformCall, count)), 1, [&](const Reg& n) {
    e.loop(integer(0), e.number(offsetof(TransformCall, channels)), e.lanes,
           [&](const Reg& channel) { transform_patch(n, channel); });
  });
  if (extra == Extra::None) return;
  const Reg report = e.pointer(offsetof(TransformCall, findings));
  e.store(report, e.op("fadd", e.vector(report), e.get(findings)));
}

}  // namespace

void WinogradTransforms::emit(RoutineEmitter& e) {
  // Lavin and Gray call these B', G and A.
  const Table<double> input{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
  const Table<double> weights{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  const Table<double> output{{1, 0}, {1, 1}, {1, -1}, {0, -1}};
  const auto define = [&](std::string_view name, Function& slot, const Table<double>& m,
                          Extra extra) {
    e.define(name, slot, [&] { emit_transform(e, m, extra); });
  };
  define("winograd_from_input", from_input, input, Extra::None);
  define("winograd_from_gradient", from_gradient, output, Extra::None);
  define("winograd_from_weights", from_weights, weights, Extra::CountHoles);
  define("winograd_to_output", to_output, transposed(output), Extra::AddBias);
  define("winograd_to_weights", to_weights, transposed(weights), Extra::MarkDoubtful);
}

}  // namespace tarry::cpu
