// One task of attention. Its matmuls go through the macro-kernel of ops/gemm.
#pragma once

#include "cpu/ops/attention/query_blocks.h"
#include "cpu/ops/gemm/staged_rows.h"

namespace tarry::cpu::attention {

// The stride of accumulators that have a column for each feature, with room for whole tiles.
template <class T>
int64_t accumulator_row(const Problem& p) {
  return conflict_free_stride<T>(round_up(p.features, p.kernels().nr()));
}

template <class T, class Stored>
class Task : QueryBlocks<T, Stored> {
  using Base = QueryBlocks<T, Stored>;
  using Base::for_blocks, Base::operand, Base::result, Base::rows_in;
  using Base::key_head_, Base::p_, Base::s_, Base::scores_, Base::workspace_;

 public:
  Task(const Problem& p, const Routine::Frame& frame, const Share& share) : Base(p, frame, share) {}

  void forward() {
    const gemm::TileScope scope(p_.kernels());
    const int64_t count = this->keys_to_pack();
    const Panels keys = pack(gathered(1, count), count, p_.features, workspace_);
    const Panels values = pack(gathered(2, count).transposed(), p_.features, count, workspace_);
    const Matrix<T> spare = new_rows();
    for_blocks([&](const QueryBlock& b) {
      const Matrix<Stored> stored = rows_in(result(0), b);
      const Matrix<T> out = accumulators_for(stored, spare);
      score(rows_in(operand(0), b), keys, scores_, b);
      mix(b, values, out);
      this->normalise(b, out);
      p_.store(out, b.rows, stored);
    });
  }

  // The forward pass for a few queries, which reads the keys and values where they lie.
  void decode() {
    const std::array spare{new_rows(), new_rows()};
    for_blocks([&](const QueryBlock& b) {
      const Matrix<Stored> stored = rows_in(result(0), b);
      const Matrix<T> out = accumulators_for(stored, spare[0]);
      attend_by_gemv(b, spare[1], out, logsumexp_of(b));
      p_.store(out, b.rows, stored);
    });
  }

  // Like `decode`, over one of `parts` parts of the keys. `rows` has a row for each query of the
  // key head, which gets its output and then its logsumexp.
  void decode_part(int64_t part, int64_t parts, Matrix<T> rows) {
    const Matrix<T> spare = new_rows();
    const auto attend = [&](QueryBlock b) {
      b.first_key = b.keys * part / parts;
      b.keys = b.keys * (part + 1) / parts - b.first_key;
      const Matrix<T> out = rows.from(b.head % p_.group * s_.queries + b.start, 0);
      attend_by_gemv(b, spare, out, out.from(0, p_.features));
      for (int64_t i = 0; i < b.rows; ++i) {
        if (this->saw_nothing(i)) *out.at(i, p_.features) = -std::numeric_limits<T>::infinity();
      }
    };
    // Searching the hidden keys for one that is not finite would cost every part as much as
    // attending to them costs all the parts together.
    for_blocks(attend, false);
  }

  // Writes the gradient of the task's queries, and its share of those of the keys and values.
  void backward(Matrix<T> dk, Matrix<T> dv) {
    const gemm::TileScope scope(p_.kernels());
    const Panels keys = pack(own(2), p_.keys, p_.features, workspace_);
    const Panels key_rows = pack(own(2).transposed(), p_.features, p_.keys, workspace_);
    const Panels values = pack(own(3), p_.keys, p_.features, workspace_);
    const Matrix<T> gradients = this->new_block();
    const std::array spare{new_rows(), new_rows()};
    int64_t summed_keys = 0;  // the rows of `dk` and `dv` from here on are still unwritten
    const auto clear_up_to = [&](int64_t end) {
      for (; summed_keys < end; ++summed_keys) {
        for (const Matrix<T>& sums : {dk, dv})
          std::fill_n(sums.at(summed_keys, 0), p_.features, T(0));
      }
    };
    for_blocks([&](const QueryBlock& b) {
      const Matrix<const Stored> grad = rows_in(operand(0), b);
      const Matrix<const Stored> q = rows_in(operand(1), b);
      score(q, keys, scores_, b);
      score(grad, values, gradients, b);
      this->softmax_backward(b, gradients, widened(grad, b.rows, spare[0]),
                             widened(rows_in(operand(4), b), b.rows, spare[1]));
      const Matrix<Stored> stored = rows_in(result(0), b);
      const Matrix<T> dq = accumulators_for(stored, spare[0]);
      multiply(gradients.read(), key_rows, dq, {b.rows, p_.features, b.keys});
      p_.store(dq, b.rows, stored);
      const bool accumulates = summed_keys > 0;
      if (accumulates) clear_up_to(b.keys);
      summed_keys = std::max(summed_keys, b.keys);
      // sums += weights' @ x
      const auto accumulate = [&](Matrix<T> weights, Matrix<const Stored> x, Matrix<T> sums) {
        Workspace workspace;
        multiply(weights.read().transposed(), pack(x.transposed(), p_.features, b.rows, workspace),
                 sums, {b.keys, p_.features, b.rows}, accumulates);
      };
      accumulate(scores_, grad, dv);
      accumulate(gradients, q, dk);
    });
    clear_up_to(p_.keys);
  }

 private:
  static constexpr bool kIsWide = std::is_same_v<T, Stored>;

  struct Panels {
    gemm::PanelFormat format;
    std::byte* data;
  };
  struct Sizes {
    int64_t m, n, k;
  };

  template <class U>
  gemm::Operand operand_of(Matrix<const U> x, int64_t rows, int64_t columns) const {
    return {std::is_same_v<U, Stored> ? p_.dtype : math_type(p_.dtype),
            {rows, x.row},
            {columns, x.column}};
  }
  // The task's key head in operand `i`.
  Matrix<const Stored> own(size_t i) const { return operand(i).of(s_.batch, key_head_); }

  // Calls `body(done, count, rows)` for each stretch of those keys or values that is in one page.
  template <class Body>
  void for_pages(size_t i, int64_t first, int64_t count, const Body& body) const {
    if (!p_.attrs.paged) return body(0, count, own(i).from(first, 0));
    for (int64_t done = 0, length = 0; done < count; done += length) {
      const int64_t key = s_.first_key + first + done;
      const int64_t page = std::clamp<int64_t>(*s_.pages.at(0, key / p_.keys), 0, p_.pages - 1);
      length = std::min(count - done, p_.keys - key % p_.keys);
      body(done, length, operand(i).of(page, key_head_, key % p_.keys));
    }
  }

  // The first keys or values, as one matrix.
  Matrix<const Stored> gathered(size_t i, int64_t count) {
    if (!p_.attrs.paged) return own(i);
    const Matrix<Stored> all{workspace_.template take<Stored>(count * p_.features), p_.features, 1};
    for_pages(i, 0, count, [&](int64_t done, int64_t length, Matrix<const Stored> rows) {
      for (int64_t j = 0; j < length; ++j)
        std::copy_n(rows.at(j, 0), p_.features, all.at(done + j, 0));
    });
    return all.read();
  }

  Matrix<T> logsumexp_of(const QueryBlock& b) {
    if (this->frame_.results.size() == 1) return {unwanted_.data(), 1, 1};
    return rows_in(this->template result<T>(1), b);
  }

  // Room for a block's accumulators or widened operands, which only 16-bit floats need.
  Matrix<T> new_rows() {
    if (kIsWide) return {};
    const int64_t row = accumulator_row<T>(p_);
    return {workspace_.template take<T>(this->block_rows_ * row), row, 1};
  }
  static Matrix<T> accumulators_for(Matrix<Stored> result, Matrix<T> spare) {
    if constexpr (kIsWide) return result;
    return spare;
  }
  Matrix<const T> widened(Matrix<const Stored> x, int64_t rows, Matrix<T> spare) const {
    if constexpr (kIsWide) return x;
    p_.widener.to_rows(operand_of(x, rows, p_.features), as_bytes(x).data, {0, rows},
                       {0, p_.features}, as_bytes(spare).data, as_bytes(spare).row);
    return spare.read();
  }

  // `b` is N x K.
  Panels pack(Matrix<const Stored> b, int64_t n, int64_t k, Workspace& workspace) const {
    const gemm::PanelFormat format = p_.of_operands->format(n, k);
    const int64_t panel = format.panel_bytes();
    const int64_t bytes = ceil_div(n, format.width) * panel;
    auto* const data = workspace.take<std::byte>(bytes);
    const int64_t cleared = format.k() > k ? bytes : n % format.width != 0 ? panel : 0;
    std::memset(data + bytes - cleared, 0, cleared);
    p_.of_operands->packer.to_panels(operand_of(b, n, k), as_bytes(b).data, {0, n}, {0, k},
                                     {data, format.width, panel});
    return {format, data};
  }

  // c = a @ b, or c += a @ b. It may use less of `b` than was packed.
  template <class A>
  void multiply(Matrix<const A> a, const Panels& b, Matrix<T> c, Sizes sizes,
                bool accumulates = false) const {
    const gemm::Plan& plan = std::is_same_v<A, T> ? *p_.of_scores : *p_.of_operands;
    if (plan.reads_in_place) return multiply(gemm::ABlock::of(a), b, c, sizes, accumulates);
    const gemm::Operand source = operand_of(a, sizes.m, sizes.k);
    sizes.k = round_up(sizes.k, p_.kernels().kernel.k_step);
    Workspace workspace;
    gemm::StagedRows staged(p_.method(plan), b.format, sizes.m, sizes.k, workspace);
    multiply(staged.stage(source, as_bytes(a).data, {0, sizes.m}, {0, sizes.k}), b, c, sizes,
             accumulates);
  }
  void multiply(const gemm::ABlock& a, const Panels& b, Matrix<T> c, Sizes sizes,
                bool accumulates = false) const {
    gemm::multiply_block(p_.kernels(), a, {b.data, &b.format, sizes.n},
                         {{0, sizes.m}, {0, sizes.k}, as_bytes(c), accumulates});
  }

  // Whole vectors of scores are written, since a masked store is slow.
  void score(Matrix<const Stored> a, const Panels& b, Matrix<T> scores,
             const QueryBlock& block) const {
    multiply(a, b, scores,
             {block.rows, whole_vectors(block.keys, this->softmax_.lanes), p_.features});
  }

  // out = softmax(scores) @ values, but for the division. The softmax writes its weights in the
  // form that the kernels read.
  void mix(const QueryBlock& b, const Panels& values, Matrix<T> out) {
    if (p_.of_scores->reads_in_place) {
      this->softmax(b, logsumexp_of(b), scores_.data, scores_.row, b.keys);
      return multiply(scores_.read(), values, out, {b.rows, p_.features, b.keys});
    }
    const gemm::KernelDescriptor& kernel = p_.kernels().kernel;
    const int64_t k = round_up(b.keys, kernel.k_step);
    Workspace workspace;
    gemm::StagedRows weights(p_.method(*p_.of_scores), values.format, b.rows, k, workspace);
    this->softmax(b, logsumexp_of(b), weights.memory().data,
                  weights.memory().row / size_of(kernel.a), k);
    multiply(weights.complete(b.rows), values, out, {b.rows, p_.features, k});
  }

  void attend_by_gemv(const QueryBlock& b, Matrix<T> spare, Matrix<T> out, Matrix<T> logsumexp) {
    const Matrix<const T> q = widened(rows_in(operand(0), b), b.rows, spare);
    for_pages(1, b.first_key, b.keys, [&](int64_t done, int64_t count, Matrix<const Stored> k) {
      const GemvKernels::GemvCall call{
          k.data,      k.row, count, p_.features, q.data, q.row, scores_.at(0, done),
          scores_.row, b.rows};
      p_.gemv->dot_rows(&call);
    });
    this->softmax(b, logsumexp, scores_.data, scores_.row, b.keys);
    for (int64_t i = 0; i < b.rows; ++i) std::fill_n(out.at(i, 0), p_.features, T(0));
    for_pages(2, b.first_key, b.keys, [&](int64_t done, int64_t count, Matrix<const Stored> v) {
      const GemvKernels::GemvCall call{
          v.data,      v.row,    count,   p_.features, scores_.at(0, done),
          scores_.row, out.data, out.row, b.rows};
      p_.gemv->sum_rows(&call);
    });
    this->normalise(b, out);
  }

  std::array<T, kMaxQueries> unwanted_;  // the logsumexps, if they are no result
};

}  // namespace tarry::cpu::attention
