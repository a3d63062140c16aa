#include "cpu/ops/conv/winograd_transforms.h"

#include <cstddef>

namespace tarry::cpu {
namespace {

using Call = WinogradTransforms::Call;
using Squares = WinogradTransforms::Squares;
template <class T>
using Table = std::vector<std::vector<T>>;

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

void emit_transform(RoutineEmitter& e, const Table<double>& m, bool leaves) {
  const auto places = [&](size_t side, size_t size, const Reg& n, const Reg& channel) {
    const Reg start =
        e.at(e.at(e.pointer(side), n, e.number(side + offsetof(Squares, next))), channel);
    Table<Reg> all(size);
    for (int64_t i = 0; i < std::ssize(all); ++i) {
      const Reg row = e.at(start, integer(i), e.number(side + offsetof(Squares, down)));
      for (int64_t j = 0; j < std::ssize(all); ++j)
        all[i].push_back(e.at(row, integer(j), e.number(side + offsetof(Squares, across))));
    }
    return all;
  };
  const Writer::Variable check = e.variable(e.constant(0));
  const auto square = [&](const Reg& n, const Reg& channel) {
    Table<Reg> x = places(offsetof(Call, from), m[0].size(), n, channel);
    for (std::vector<Reg>& row : x) {
      for (Reg& place : row) place = e.vector(place);
    }
    const Table<Reg> y = transposed(times(e, m, transposed(times(e, m, x))));
    const Table<Reg> targets = places(offsetof(Call, to), m.size(), n, channel);
    const Reg bias = leaves ? e.vector(e.at(e.pointer(offsetof(Call, bias)), channel)) : Reg();
    Reg total = e.constant(-0.0);
    for (size_t i = 0; i < y.size(); ++i) {
      for (size_t j = 0; j < y.size(); ++j) {
        e.store(targets[i][j], leaves ? e.op("fadd", y[i][j], bias) : y[i][j]);
        if (leaves) total = e.op("fadd", total, y[i][j]);
      }
    }
    if (leaves) e.accumulate(check, total, e.constant(0));
  };
  e.loop(integer(0), e.number(offsetof(Call, count)), 1, [&](const Reg& n) {
    e.loop(integer(0), e.number(offsetof(Call, channels)), e.lanes,
           [&](const Reg& channel) { square(n, channel); });
  });
  if (!leaves) return;
  const Reg checks = e.pointer(offsetof(Call, check));
  e.store(checks, e.op("fadd", e.vector(checks), e.get(check)));
}

}  // namespace

void WinogradTransforms::emit(RoutineEmitter& e) {
  const Table<double> image{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
  const Table<double> kernel{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  const Table<double> features{{1, 0}, {1, 1}, {1, -1}, {0, -1}};
  e.define("winograd_of_image", of_image, [&] { emit_transform(e, image, false); });
  e.define("winograd_of_kernel", of_kernel, [&] { emit_transform(e, kernel, false); });
  e.define("winograd_of_features", of_features, [&] { emit_transform(e, features, false); });
  e.define("winograd_to_kernel", to_kernel, [&] { emit_transform(e, transposed(kernel), true); });
  e.define("winograd_to_features", to_features,
           [&] { emit_transform(e, transposed(features), true); });
}

}  // namespace tarry::cpu
