// The driver on float32, over the ways in which it reads its operands and divides its work.
#include "cpu/ops/gemm/gemm.h"

#include <random>

#include "jit.h"
#include "threads.h"

namespace tarry::cpu::gemm {
namespace {

// A matrix whose rows are two dimensions if it `is_implicit`. Returns the size of its array too.
std::pair<Operand, int64_t> layout(int64_t rows, int64_t columns, bool is_row_major,
                                   bool is_implicit) {
  const int64_t inner = is_implicit && rows % 3 == 0 ? rows / 3 : rows;
  const int64_t step = is_row_major ? columns : 1;
  const Offsets down(Axes{{rows / inner, inner}, {(inner + 1) * step, step}});
  return {{ir::DType::F32, down, {columns, is_row_major ? 1 : rows + 3}}, (rows + 3) * columns};
}

TEST(Gemm, IsExactForEveryLayoutAndTeam) {
  constexpr std::array<std::array<int64_t, 3>, 9> kSizes{{{1, 70, 700},
                                                          {2, 300, 9},
                                                          {9, 531, 270},
                                                          {39, 1, 600},
                                                          {45, 90, 33},
                                                          {12, 21, 4200},
                                                          {150, 75, 30},
                                                          {3, 3, 3},
                                                          {21, 150, 530}}};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto numbers = [&](int64_t count) {
    std::vector<float> all(count);
    for (float& x : all) x = static_cast<float>(random() % 9) - 4;
    return all;
  };
  const auto bytes_of = [](std::vector<float>& x) {
    return reinterpret_cast<std::byte*>(x.data());
  };
  for (const auto& jit : TestJit::all()) {
    Types types = Types::all(ir::DType::F32);
    types.is_implicit = true;
    const auto plan = std::make_shared<const Plan>(types, jit->cache);
    for (const auto& [m, n, k] : kSizes) {
      for (int way = 0; way < 8; ++way) {
        const TestThreads threads(std::array{1, 3, 16}[random() % 3]);
        const auto [a, a_size] = layout(m, k, (way & 1) != 0, random() % 3 == 0);
        const auto [b, b_size] = layout(n, k, (way & 2) != 0, random() % 3 == 0);
        const auto [c, c_size] = layout(m, n, (way & 4) != 0, random() % 3 == 0);
        std::array data{numbers(a_size), numbers(b_size), numbers(c_size), numbers(n)};
        std::vector<float> want = data[2];
        std::vector<float> along(k);
        for (int64_t i = 0; i < m; ++i) {
          for (int64_t x = 0; x < k; ++x) along[x] = data[0][a.rows.at(i) + a.columns.at(x)];
          for (int64_t j = 0; j < n; ++j) {
            const float* const left = along.data();
            const float* const right = &data[1][b.rows.at(j)];
            float sum = data[3][j];
            for (int64_t x = 0; x < k; ++x) sum += left[x] * right[x * b.columns.stride];
            want[c.rows.at(i) + c.columns.at(j)] = sum;
          }
        }
        std::byte* const weights = bytes_of(data[1]);
        Gemm(plan, {1, a, b, c, {.column = 1}})
            .run({bytes_of(data[0]), {&weights, 1}, bytes_of(data[2]), bytes_of(data[3])}, {},
                 threads);
        ASSERT_TRUE(data[2] == want)
            << concat(jit->level, ' ', jit->target().vector_bytes, ": ", m, " x ", n, " x ", k,
                      ", way ", way, ", team ", threads.count());
      }
    }
  }
}

}  // namespace
}  // namespace tarry::cpu::gemm
