// Attention takes a block of queries at a time against all the keys, so that the scores never leave
// the cache: scores = q @ k', weights = softmax(scores), output = weights @ v. The backward pass
// computes the weights again from the saved logsumexp.
//
// A task packs one head's keys and values once, for all the query heads that share them. For a few
// queries, as in decoding, GEMV reads them unpacked instead, and threads may divide the keys.
#include "cpu/ops/routines.h"

#include <cmath>

#include "cpu/ops/attention/sequences.h"
#include "cpu/ops/attention/task.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using attention::kMaxQueries;
using attention::Problem;
using attention::Sequence;
using attention::Share;
using attention::Task;
using ir::Dims;

// A task with fewer keys, or with fewer queries, would be mostly overhead.
constexpr int64_t kMinKeysPerPart = 256;
constexpr int64_t kMinQueriesPerPart = 12;
// For estimating work: packing the keys costs as much as this many more queries, and the softmax as
// much as this many more features.
constexpr int64_t kPackingAsQueries = 8;
constexpr int64_t kSoftmaxAsFeatures = 16;

int64_t work_of(const Problem& p, const Sequence& s) {
  return p.key_heads * (p.group * s.queries + kPackingAsQueries) * s.keys *
         (p.features + kSoftmaxAsFeatures) / p.softmax_of_gemv->lanes;
}

// How each key head of `count` equal sequences, which follow each other in the batch, is divided
// among the tasks of a team.
struct Split {
  Split(const Problem& p, const Sequence& first, int64_t count, int64_t team)
      : sequence(first), key_heads(p.key_heads), heads(count * p.key_heads), team(team) {
    const int64_t splits = splits_per_job(heads, team);
    const bool uses_gemv = p.uses_gemv(first);
    if (uses_gemv && (!p.attrs.causal || (p.attrs.paged && first.queries == 1)))
      keys = std::clamp<int64_t>(first.keys / kMinKeysPerPart, 1, splits);
    queries = std::min(splits / keys,
                       ceil_div(p.group * first.queries, uses_gemv ? 1 : kMinQueriesPerPart));
  }
  // Of a whole batch, whose sequences have all their keys.
  Split(const Problem& p, const Threads& threads)
      : Split(p, {0, p.queries, p.keys}, p.batch,
              team_for(threads, p.batch * work_of(p, {0, p.queries, p.keys}))) {}

  int64_t tasks() const { return heads * queries * keys; }
  int64_t head_of(int64_t task) const { return task / keys / queries; }
  Share share(int64_t task) const {
    Share share{sequence, head_of(task) % key_heads, task / keys % queries, queries};
    share.sequence.batch += head_of(task) / key_heads;
    return share;
  }

  Sequence sequence;
  int64_t key_heads;
  int64_t heads;  // counted through the sequences
  int64_t team;
  int64_t keys = 1;
  int64_t queries;
};

// If the keys are divided, each part of them gives every query an output, and then its logsumexp,
// as one row. The true output is their mean, weighted by the exponentials of the logsumexps.
template <class T, class Stored>
class Forward {
 public:
  Forward(const Problem& p, const Routine::Frame& frame, const Split& split, Workspace& workspace)
      : split(split),
        p_(p),
        frame_(frame),
        rows_(p.group * split.sequence.queries),
        row_(conflict_free_stride<T>(p.features + 1)),
        parts_(split.keys > 1 ? workspace.take<T>(split.heads * split.keys * rows_ * row_)
                              : nullptr) {}

  void run(int64_t i) const {
    Task<T, Stored> task(p_, frame_, split.share(i));
    if (split.keys == 1) return p_.uses_gemv(split.sequence) ? task.decode() : task.forward();
    task.decode_part(i % split.keys, split.keys, rows_of(split.head_of(i), i % split.keys));
  }

  // All the tasks must have run.
  void merge(const Threads& threads) const {
    if (split.keys == 1) return;
    run_ranges(threads, split.heads * rows_, static_cast<double>(split.keys * p_.features),
               [&](int64_t start, int64_t end) {
                 for (int64_t i = start; i < end; ++i) merge(i / rows_, i % rows_);
               });
  }

  const Split split;

 private:
  Matrix<T> rows_of(int64_t head, int64_t part) const {
    return {parts_ + (head * split.keys + part) * rows_ * row_, row_, 1};
  }

  void merge(int64_t head, int64_t row) const {
    const int64_t features = p_.features;
    T most = -std::numeric_limits<T>::infinity();
    for (int64_t part = 0; part < split.keys; ++part)
      most = std::max(most, *rows_of(head, part).at(row, features));
    // A query whose keys are all hidden gets zeros, as in eager.
    if (std::isinf(most)) most = 0;
    T* const out = rows_of(head, 0).at(row, 0);
    T total = 0;
    for (int64_t part = 0; part < split.keys; ++part) {
      const T* const from = rows_of(head, part).at(row, 0);
      const T weight = std::exp(from[features] - most);
      total += weight;
#pragma omp simd
      for (int64_t j = 0; j < features; ++j) out[j] = weight * from[j] + (part > 0 ? out[j] : 0);
    }
    if (total == 0) total = 1;
#pragma omp simd
    for (int64_t j = 0; j < features; ++j) out[j] /= total;
    const Sequence& s = split.sequence;
    const auto place_in = [&](const auto& result) {
      return result.of(s.batch + head / p_.key_heads,
                       head % p_.key_heads * p_.group + row / s.queries,
                       s.first_query + row % s.queries);
    };
    p_.store(Matrix<T>{out, row_, 1}, 1, place_in(p_.result<Stored>(frame_, 0)));
    if (frame_.results.size() > 1) *place_in(p_.result<T>(frame_, 1)).data = most + std::log(total);
  }

  const Problem& p_;
  const Routine::Frame& frame_;
  int64_t rows_;  // the queries of a key head
  int64_t row_;
  T* parts_;
};

template <class T, class Stored>
void forward(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  Workspace workspace;
  const Forward<T, Stored> pass(p, frame, Split(p, threads), workspace);
  run_tasks(threads, pass.split.team, pass.split.tasks(), [&](int64_t i) { pass.run(i); });
  pass.merge(threads);
}

// Each sequence is split for its share of the team, and all their tasks are one parallel loop.
template <class T, class Stored>
void ragged(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  const std::vector<Sequence> sequences = attention::sequences_of(p, frame);
  int64_t work = 0;
  int64_t queries = 0;
  for (const Sequence& s : sequences) {
    work += work_of(p, s);
    queries += s.queries;
  }
  if (queries < p.batch * p.queries) {
    std::fill_n(p.result<Stored>(frame, 0).data,
                p.batch * p.queries * p.key_heads * p.group * p.features, Stored{0});
  }
  const int64_t team = team_for(threads, work);
  Workspace workspace;
  std::vector<Forward<T, Stored>> passes;
  std::vector<int64_t> first_tasks{0};
  passes.reserve(sequences.size());
  for (const Sequence& s : sequences) {
    const int64_t share = 1 + team * work_of(p, s) / (work + 1);
    passes.emplace_back(p, frame, Split(p, s, 1, share), workspace);
    first_tasks.push_back(first_tasks.back() + passes.back().split.tasks());
  }
  run_tasks(threads, team, first_tasks.back(), [&](int64_t task) {
    const auto i = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
    passes[i].run(task - first_tasks[i]);
  });
  for (const Forward<T, Stored>& pass : passes) pass.merge(threads);
}

// Each task sums its share of the gradients of the keys and of the values, which are results 1 and
// 2. The shares of one key head are added afterwards.
template <class T, class Stored>
void backward(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  const Split split(p, threads);
  const int64_t parts = split.queries;
  const int64_t row = attention::accumulator_row<T>(p);
  const int64_t size = round_up(p.keys, p.kernels().kernel.mr) * row;
  const auto result_of = [&](int64_t head, int64_t result) {
    return p.result<Stored>(frame, result).of(head / p.key_heads, head % p.key_heads);
  };
  // The first part of a head sums in the results themselves if it can. A lone part otherwise has
  // memory of its own.
  constexpr int64_t kInPlace = std::is_same_v<T, Stored> ? 1 : 0;
  Workspace shared;
  T* const memory = shared.take<T>(parts == 1 ? 0 : split.heads * (parts - kInPlace) * 2 * size);
  const auto sums_of = [&](int64_t head, int64_t part, int64_t result) {
    if constexpr (kInPlace == 1) {
      if (part == 0) return result_of(head, result);
    }
    const int64_t place = 2 * (head * (parts - kInPlace) + part - kInPlace) + result - 1;
    return Matrix<T>{memory + place * size, row, 1};
  };
  run_tasks(threads, split.team, split.tasks(), [&](int64_t i) {
    const Share share = split.share(i);
    Workspace own;
    const auto sums = [&](int64_t result) {
      return parts == 1 && kInPlace == 0 ? Matrix<T>{own.take<T>(size), row, 1}
                                         : sums_of(split.head_of(i), share.part, result);
    };
    const Matrix<T> dk = sums(1);
    const Matrix<T> dv = sums(2);
    Task<T, Stored>(p, frame, share).backward(dk, dv);
    if (parts > 1) return;
    p.store(dk, p.keys, result_of(split.head_of(i), 1));
    p.store(dv, p.keys, result_of(split.head_of(i), 2));
  });
  if (parts == 1) return;
  const double work_per_key = static_cast<double>(2 * parts * p.features) / 4;
  run_ranges(threads, split.heads * p.keys, work_per_key, [&](int64_t start, int64_t end) {
    for (int64_t count = 0; start < end; start += count) {
      const int64_t head = start / p.keys;
      const int64_t key = start % p.keys;
      count = std::min(end - start, p.keys - key);
      for (const int64_t result : {1, 2}) {
        const Matrix<T> total = sums_of(head, 0, result).from(key, 0);
        for (int64_t part = 1; part < parts; ++part)
          add_rows(sums_of(head, part, result).from(key, 0).read(), count, p.features, total);
        p.store(total, count, result_of(head, result).from(key, 0));
      }
    }
  });
}

// Each thread packs up to three matrices of keys or values, and holds up to three blocks of scores.
// In the backward pass each task may also sum two gradients of the size of the keys.
int64_t scratch_elements(const Problem& p, const Threads& threads) {
  const Split split(p, threads);
  const int64_t keys = p.keys * p.most_pages;
  const int64_t matrix = round_up(keys, p.kernels().nr()) * attention::accumulator_row<float>(p);
  const int64_t scores = kMaxQueries * conflict_free_stride<float>(keys);
  const int64_t sums = p.is_forward ? 0 : split.queries > 1 ? split.tasks() : split.team;
  return split.team * 3 * (matrix + scores) + sums * 2 * matrix;
}

// The four strides of an array that is used with `columns` columns. An extent of 1 gets a stride of
// 0, so that it broadcasts. But a single column counts as contiguous.
std::array<int64_t, 4> strides_of(const Dims& shape, const Dims& strides, int64_t columns) {
  std::array<int64_t, 4> all{};
  const size_t first = shape.size() <= 2 ? 4 - shape.size() : 0;
  for (size_t d = 0; d < shape.size(); ++d) all[first + d] = shape[d] == 1 ? 0 : strides[d];
  if (columns == 1) all[3] = 1;
  return all;
}

}  // namespace

bool has_own_attention(const ir::Node& node, const std::vector<ArrayType>& operands) {
  if (node.prim == ir::Prim::RaggedAttention) return true;
  if (node.prim != ir::Prim::Attention && node.prim != ir::Prim::AttentionBackward) return false;
  const bool has_mask = std::ssize(operands) == info(node.prim).max_operands;
  return !has_mask || operands.back().dtype == math_type(operands[0].dtype);
}

Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, RoutineCache& kernels,
                          const Threads& threads) {
  const bool is_ragged = node.prim == ir::Prim::RaggedAttention;
  const bool is_forward = node.prim != ir::Prim::AttentionBackward;
  const auto attrs = ir::AttentionAttrs::unpack(node.attrs);
  const ir::DType dtype = operands[0].dtype;
  const Dims& q = operands[0].shape;
  const Dims& k = operands[2].shape;
  Problem p{.is_forward = is_forward,
            .mask_operand = !is_forward || attrs.paged ? 6U
                            : is_ragged                ? 4U
                                                       : 3U,
            .attrs = attrs,
            .dtype = dtype,
            .batch = q[0],
            .key_heads = k[1],
            .group = q[1] / k[1],
            .queries = q[2],
            .keys = k[2],
            .features = q[3],
            .pages = k[0],
            .sequences = attrs.paged ? operands.back().shape[0] : q[0],
            .most_pages = attrs.paged ? operands.back().shape[1] : 1};
  for (const ArrayType& x : operands) {
    const int64_t columns = x.dtype == ir::DType::I32            ? x.shape.back()
                            : p.strides.size() == p.mask_operand ? p.keys
                                                                 : p.features;
    p.strides.push_back(strides_of(x.shape, x.strides, columns));
  }
  for (const ir::Type& type : results) {
    const ir::Strided layout = ir::transposed(type.shape, ir::inverse(p.attrs.order(type.rank())));
    p.strides.push_back(strides_of(layout.shape, layout.strides, 1));
  }
  const bool features_are_contiguous =
      p.strides[0][3] == 1 && p.strides[1][3] == 1 && p.strides[2][3] == 1;
  // Loaded for any number of queries, so that a later size compiles nothing.
  const auto gemv = kernels.routines<GemvKernels>(dtype);
  if (is_forward && features_are_contiguous) p.gemv = gemv;
  // Keys and values are read many times. If the processor cannot multiply them as they are, they
  // are widened once, as they are packed.
  const ir::DType wide = math_type(dtype);
  const bool stays_narrow = gemm::find_native_kernel(kernels.target(), dtype) != nullptr;
  gemm::Types types{dtype, dtype, stays_narrow ? dtype : wide, dtype};
  p.of_operands = std::make_shared<const gemm::Plan>(types, kernels);
  types.a = wide;
  p.of_scores = std::make_shared<const gemm::Plan>(types, kernels);
  p.softmax_of_gemv = kernels.routines<SoftmaxKernels>(wide);
  p.softmax_of_tiles = kernels.routines<SoftmaxKernels>(types.precision);
  p.widener = gemm::Packer(dtype, wide, kernels);
  const int64_t scratch_bytes = scratch_elements(p, threads) * size_of(wide);
  const int64_t work = p.batch * work_of(p, {0, p.queries, p.keys * p.most_pages});
  const auto pass = [&]<class T, class Stored>(T, Stored) {
    return is_ragged ? ragged<T, Stored> : is_forward ? forward<T, Stored> : backward<T, Stored>;
  };
  const auto body = is_half(dtype)            ? pass(float{}, uint16_t{})
                    : dtype == ir::DType::F32 ? pass(float{}, float{})
                                              : pass(double{}, double{});
  return {.run = [p = std::move(p), threads = &threads,
                  body](const Routine::Frame& frame) { body(p, frame, *threads); },
          .scratch_bytes = scratch_bytes,
          .work = work};
}

}  // namespace tarry::cpu
