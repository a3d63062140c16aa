// Attention takes a block of queries at a time against all the keys, so that the scores never leave
// the cache: scores = q @ k', weights = softmax(scores), output = weights @ v. The backward pass
// computes the weights again from the saved logsumexp.
//
// A task packs one head's keys and values once, for all the query heads that share them. For one or
// two queries, as in decoding, matrix-vector products read them unpacked instead.
#include "cpu/ops/attention/attention.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/ops/attention/softmax.h"
#include "cpu/ops/matmul/gemv.h"
#include "cpu/ops/matmul/panels.h"
#include "cpu/support/parallel.h"
#include "ir/library.h"

namespace tarry::cpu {
namespace {

using ir::Dims;

// In a block. Its scores are read three times, and should still be in the cache.
constexpr int64_t kMaxQueries = 16 * kTileRows;
// So few queries would not repay the packing of the keys.
constexpr int64_t kMaxGemvQueries = 2;
// For estimating work: packing the keys costs as much as this many more queries, and the softmax as
// much as this many more features.
constexpr int64_t kPackingAsQueries = 8;
constexpr int64_t kSoftmaxAsFeatures = 16;

// An array of (batch, head, position, feature). It has no data if it is an absent mask.
template <class T>
struct Heads {
  T* data = nullptr;
  std::array<int64_t, 4> strides{};

  Matrix<T> of(int64_t batch, int64_t head, int64_t position = 0) const {
    if (data == nullptr) return {};
    return Matrix<T>{data + batch * strides[0] + head * strides[1], strides[2], strides[3]}.from(
        position, 0);
  }
};

// All that is known before a run. See ir/prim.h for the order of the operands.
struct Problem {
  size_t mask_operand() const { return is_forward ? 3 : 6; }

  bool is_forward;
  ir::AttentionAttrs attrs;
  int64_t batch, key_heads;
  int64_t group;  // query heads for each key head
  int64_t queries, keys, features;
  std::vector<std::array<int64_t, 4>> strides;  // of the operands and then the results
  std::vector<int64_t> result_bytes;
  BlockKernels<> blocks;
  std::shared_ptr<const SoftmaxKernels> softmax;
  std::shared_ptr<const GemvKernels> gemv;  // null unless the keys are read unpacked
};

// `rows` queries of one head from `start` on, none of which sees more than the first `keys` keys.
struct QueryBlock {
  int64_t head, start, rows, keys;
};

template <class T>
class Task {
 public:
  // `parts` tasks share each key head, and take its blocks of queries in turn.
  Task(const Problem& p, const Routine::Frame& frame, int64_t number, int64_t parts)
      : p_(p),
        frame_(frame),
        tiles_(*p.blocks.tiles),
        batch_(number / parts / p.key_heads),
        key_head_(number / parts % p.key_heads),
        part_(number % parts),
        parts_(parts),
        stride_(conflict_free_stride<T>(p.keys)) {
    // Two blocks of scores must fit, since the backward pass also has their gradients.
    const int64_t fitting = cache_block_bytes() / static_cast<int64_t>(2 * stride_ * sizeof(T));
    // Smaller blocks skip more of what a causal mask hides.
    const int64_t most = p.attrs.causal ? kMaxQueries / 2 : kMaxQueries;
    // If the parts cannot divide the query heads, each head needs a block for every part.
    const int64_t shared = p.group % parts == 0 ? p.queries : ceil_div(p.queries, parts);
    block_rows_ = even_part_size(shared, std::clamp(fitting, most / 2, most), kTileRows);
    scores_ = new_block();
  }

  void forward() {
    const Matrix<const T> k = operand(1).of(batch_, key_head_);
    const Matrix<const T> v = operand(2).of(batch_, key_head_);
    if (p_.gemv) return for_blocks([&](const QueryBlock& b) { attend_by_gemv(b, k, v); });
    const Panels<T> keys = packed(k.transposed(), p_.features, p_.keys);
    const Panels<T> values = packed(v, p_.keys, p_.features);
    for_blocks([&](const QueryBlock& b) {
      keys.multiply(rows_in(operand(0), b), {}, scores_, b.rows, b.keys, p_.features);
      softmax(b);
      values.multiply(scores_.read(), {}, rows_in(result(0), b), b.rows, p_.features, b.keys);
    });
  }

  // Writes the gradient of its queries, and its share of those of the keys and values.
  void backward(Matrix<T> dk, Matrix<T> dv) {
    const Matrix<const T> k = operand(2).of(batch_, key_head_);
    const Panels<T> keys = packed(k.transposed(), p_.features, p_.keys);
    const Panels<T> key_rows = packed(k, p_.keys, p_.features);
    const Panels<T> values =
        packed(operand(3).of(batch_, key_head_).transposed(), p_.features, p_.keys);
    const Matrix<T> gradients = new_block();
    T* const memory = workspace_.take<T>(block_rows_ * round_up(p_.features, tiles_.lanes));
    int64_t summed_keys = 0;  // the rows of `dk` and `dv` from here on are still unwritten
    for_blocks([&](const QueryBlock& b) {
      const Matrix<const T> grad = rows_in(operand(0), b);
      const Matrix<const T> q = rows_in(operand(1), b);
      keys.multiply(q, {}, scores_, b.rows, b.keys, p_.features);
      values.multiply(grad, {}, gradients, b.rows, b.keys, p_.features);
      softmax_backward(b, gradients);
      key_rows.multiply(gradients.read(), {}, rows_in(result(0), b), b.rows, p_.features, b.keys);
      // sums += weights' @ rows
      const auto accumulate = [&](Matrix<T> weights, Matrix<const T> rows, Matrix<T> sums) {
        const Panels<T> panels(tiles_, memory, b.rows, p_.features);
        const Matrix<const T> a = weights.read().transposed();
        panels.pack(*p_.blocks.transposer, rows);
        panels.multiply(a, sums.read(), sums, std::min(summed_keys, b.keys));
        panels.multiply(a.from(summed_keys, 0), {}, sums.from(summed_keys, 0),
                        b.keys - summed_keys);
      };
      accumulate(scores_, grad, dv);
      accumulate(gradients, q, dk);
      summed_keys = std::max(summed_keys, b.keys);
    });
    for (int64_t j = summed_keys; j < p_.keys; ++j) {
      for (const Matrix<T>& sums : {dk, dv}) std::fill_n(sums.at(j, 0), p_.features, T(0));
    }
  }

  Matrix<T> key_result(size_t i) const { return result(i).of(batch_, key_head_); }

 private:
  Heads<const T> operand(size_t i) const {
    if (i >= frame_.operands.size()) return {};
    return {reinterpret_cast<const T*>(frame_.operands[i]), p_.strides[i]};
  }
  Heads<T> result(size_t i) const {
    return {reinterpret_cast<T*>(frame_.allocated[i]->data()),
            p_.strides[frame_.operands.size() + i]};
  }
  template <class U>
  Matrix<U> rows_in(const Heads<U>& x, const QueryBlock& b) const {
    return x.of(batch_, b.head, b.start);
  }
  Matrix<T> new_block() { return {workspace_.take<T>(block_rows_ * stride_), stride_, 1}; }

  Panels<T> packed(Matrix<const T> x, int64_t depth, int64_t columns) {
    const Panels<T> panels(tiles_, workspace_, depth, columns);
    panels.pack(*p_.blocks.transposer, x);
    return panels;
  }

  // Drops the last keys if the mask hides them from every query of the block, as it does padding.
  int64_t keys_needed(const QueryBlock& b) {
    const Matrix<const T> mask = rows_in(operand(p_.mask_operand()), b);
    if (mask.data == nullptr || mask.column != 1 || p_.gemv) return b.keys;
    int64_t end = 1;
    for (int64_t i = b.rows; i-- > 0 && end < b.keys;) {
      // Rows of a padding mask are equal, and comparing them is quicker than searching each.
      const size_t bytes = (b.keys - end) * sizeof(T);
      if (i + 1 < b.rows && std::memcmp(mask.at(i, end), mask.at(i + 1, end), bytes) == 0) continue;
      int64_t j = b.keys;
      while (j > end && *mask.at(i, j - 1) == -std::numeric_limits<T>::infinity()) --j;
      end = j;
    }
    // In eager, a hidden key or value that is not finite still makes the result NaN, so it stays.
    for (; finite_from_ > end; --finite_from_) {
      for (const size_t i : {1, 2}) {
        if (!is_finite(operand(p_.is_forward ? i : i + 1).of(batch_, key_head_, finite_from_ - 1)))
          return std::min(finite_from_, b.keys);
      }
    }
    return end;
  }

  // Multiplying by zero gives NaN for exactly the values that are not finite.
  bool is_finite(Matrix<const T> row) const {
    T sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t j = 0; j < p_.features; ++j) sum += row.data[j * row.column] * 0;
    return sum == 0;
  }

  template <class Body>
  void for_blocks(const Body& body) {
    const int64_t each = ceil_div(p_.queries, block_rows_);
    for (int64_t i = part_; i < each * p_.group; i += parts_) {
      const int64_t start = i / p_.group * block_rows_;
      const int64_t rows = std::min(block_rows_, p_.queries - start);
      QueryBlock b{key_head_ * p_.group + i % p_.group, start, rows,
                   p_.attrs.causal ? std::min(start + rows, p_.keys) : p_.keys};
      b.keys = keys_needed(b);
      body(b);
    }
  }

  SoftmaxKernels::Rows softmax_call(const QueryBlock& b, Matrix<const T> logsumexp) {
    Matrix<const T> mask = rows_in(operand(p_.mask_operand()), b);
    if (mask.data != nullptr && mask.column != 1) {
      if (mask_.data == nullptr) mask_ = new_block();
      p_.blocks.transposer->transpose(mask.transposed(), b.keys, b.rows, mask_);
      mask = mask_.read();
    }
    return {scores_.data,
            stride_,
            b.rows,
            b.keys,
            p_.attrs.causal ? b.start + 1 : b.keys,
            p_.attrs.scale,
            mask.data,
            mask.row,
            const_cast<T*>(logsumexp.data),
            logsumexp.row};
  }

  void softmax(const QueryBlock& b) {
    const SoftmaxKernels::Rows call = softmax_call(b, rows_in(result(1), b).read());
    p_.softmax->forward(&call);
  }

  void softmax_backward(const QueryBlock& b, Matrix<T> gradients) {
    const Matrix<const T> grad = rows_in(operand(0), b);
    const Matrix<const T> out = rows_in(operand(4), b);
    std::array<T, kMaxQueries> dots{};
    for (int64_t i = 0; i < b.rows; ++i) {
      T sum = 0;
      if (grad.column == 1 && out.column == 1) {
#pragma omp simd reduction(+ : sum)
        for (int64_t j = 0; j < p_.features; ++j) sum += grad.at(i, 0)[j] * out.at(i, 0)[j];
      } else {
        for (int64_t j = 0; j < p_.features; ++j) sum += *grad.at(i, j) * *out.at(i, j);
      }
      dots[i] = sum;
    }
    SoftmaxKernels::Rows call = softmax_call(b, rows_in(operand(5), b));
    call.gradients = gradients.data;
    call.dots = dots.data();
    p_.softmax->backward(&call);
  }

  void attend_by_gemv(const QueryBlock& b, Matrix<const T> k, Matrix<const T> v) {
    const Matrix<const T> q = rows_in(operand(0), b);
    const Matrix<T> out = rows_in(result(0), b);
    const GemvKernels::Call score{k.data, k.row,        b.keys,  p_.features, q.data,
                                  q.row,  scores_.data, stride_, b.rows};
    p_.gemv->dot_rows(&score);
    softmax(b);
    for (int64_t i = 0; i < b.rows; ++i) std::fill_n(out.at(i, 0), p_.features, T(0));
    const GemvKernels::Call mix{v.data,  v.row,    b.keys,  p_.features, scores_.data,
                                stride_, out.data, out.row, b.rows};
    p_.gemv->sum_rows(&mix);
  }

  const Problem& p_;
  const Routine::Frame& frame_;
  const TileKernels& tiles_;
  int64_t batch_, key_head_, part_, parts_;
  int64_t stride_;  // between rows of scores
  int64_t block_rows_;
  int64_t finite_from_ = p_.keys;  // keys and values are known to be finite from here on
  Workspace workspace_;
  Matrix<T> scores_;
  Matrix<T> mask_;
};

template <class T>
void run(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  for (size_t i = 0; i < p.result_bytes.size(); ++i)
    frame.allocated[i] = runtime::allocate(p.result_bytes[i]);
  const int64_t heads = p.batch * p.key_heads;
  const int64_t team =
      team_for(threads, heads * (p.group * p.queries + kPackingAsQueries) * p.keys *
                            (p.features + kSoftmaxAsFeatures) / p.softmax->lanes);
  const int64_t parts = p.gemv ? 1 : splits_per_job(heads, team);
  if (p.is_forward) {
    return run_tasks(threads, team, heads * parts,
                     [&](int64_t i) { Task<T>(p, frame, i, parts).forward(); });
  }
  // The first task of a key head sums the gradients of its keys and values in results 1 and 2. Each
  // other task has two buffers instead, which are added to those afterwards.
  Workspace workspace;
  const int64_t size = p.keys * p.features;
  T* const buffers = workspace.take<T>(heads * (parts - 1) * 2 * size);
  const auto sums = [&](int64_t task, int64_t result) {
    const int64_t earlier_first_tasks = task / parts + 1;
    const int64_t place = 2 * (task - earlier_first_tasks) + result - 1;
    return Matrix<T>{buffers + place * size, p.features, 1};
  };
  run_tasks(threads, team, heads * parts, [&](int64_t i) {
    Task<T> task(p, frame, i, parts);
    if (i % parts == 0) {
      task.backward(task.key_result(1), task.key_result(2));
    } else {
      task.backward(sums(i, 1), sums(i, 2));
    }
  });
  for (int64_t i = 0; i < heads * parts; ++i) {
    if (i % parts == 0) continue;
    const Task<T> task(p, frame, i, parts);
    for (const int64_t result : {1, 2})
      add_rows(sums(i, result).read(), p.keys, p.features, task.key_result(result));
  }
}

// Each thread packs up to three matrices of keys or values, and holds up to three blocks of scores.
// In the backward pass it may also sum the gradients of every head's keys and values on its own.
int64_t scratch_elements(const Problem& p, int64_t team) {
  const int64_t lanes = p.softmax->lanes;
  const int64_t heads = p.batch * p.key_heads;
  const int64_t matrix = round_up(p.keys, lanes) * round_up(p.features, lanes);
  const int64_t scores = kMaxQueries * conflict_free_stride<float>(p.keys);
  const int64_t sums = p.is_forward ? 0 : (splits_per_job(heads, team) - 1) * heads * 2 * matrix;
  return team * 3 * (matrix + scores) + sums;
}

// The four strides of an array that is used with `columns` columns. An extent of 1 gets a stride of
// 0, so that it broadcasts. But a single column counts as contiguous.
std::array<int64_t, 4> strides_of(const Dims& shape, const Dims& strides, int64_t columns) {
  std::array<int64_t, 4> all{};
  const size_t first = shape.size() == 2 ? 2 : 0;
  for (size_t d = 0; d < shape.size(); ++d) all[first + d] = shape[d] == 1 ? 0 : strides[d];
  if (columns == 1) all[3] = 1;
  return all;
}

}  // namespace

bool has_own_attention(const ir::Node& node, const std::vector<ArrayType>& operands) {
  if (node.prim != ir::Prim::Attention && node.prim != ir::Prim::AttentionBackward) return false;
  return !is_half(operands[0].dtype) && operands.back().dtype == operands[0].dtype;
}

Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, KernelCache& kernels,
                          const Threads& threads) {
  const bool forward = node.prim == ir::Prim::Attention;
  const ir::DType dtype = operands[0].dtype;
  const Dims& q = operands[0].shape;
  const Dims& k = operands[2].shape;
  Problem p{forward, ir::AttentionAttrs::unpack(node.attrs), q[0], k[1], q[1] / k[1], q[2], k[2],
            q[3]};
  for (const ArrayType& x : operands) {
    p.strides.push_back(
        strides_of(x.shape, x.strides, p.strides.size() == p.mask_operand() ? p.keys : p.features));
  }
  for (const ir::Type& type : results) {
    const ir::Strided layout = ir::transposed(type.shape, ir::inverse(p.attrs.order(type.rank())));
    p.strides.push_back(strides_of(layout.shape, layout.strides, 1));
    p.result_bytes.push_back(type.bytes());
  }
  p.blocks = {kernels.routines<TileKernels>(dtype), kernels.routines<Transposer>(dtype)};
  p.softmax = kernels.routines<SoftmaxKernels>(dtype);
  const bool features_are_contiguous =
      p.strides[0][3] == 1 && p.strides[1][3] == 1 && p.strides[2][3] == 1;
  if (forward && features_are_contiguous && p.group * p.queries <= kMaxGemvQueries)
    p.gemv = kernels.routines<GemvKernels>(dtype);
  const int64_t scratch_bytes = scratch_elements(p, threads.count()) * size_of(dtype);
  return {[p = std::move(p), threads = &threads,
           body = dtype == ir::DType::F32 ? run<float> : run<double>](const Routine::Frame& frame) {
            body(p, frame, *threads);
          },
          scratch_bytes};
}

}  // namespace tarry::cpu
