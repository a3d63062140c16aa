// Attention takes a block of queries at a time against all the keys, so that the scores never leave
// the cache: scores = q @ k', weights = softmax(scores), output = weights @ v. The backward pass
// computes the weights again from the saved logsumexp.
//
// A task packs one head's keys and values once, for all the query heads that share them. For a few
// queries, as in decoding, GEMV reads them unpacked instead, and threads may divide the keys.
#include "cpu/ops/routines.h"

#include <cmath>

#include "cpu/ops/attention/task.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using attention::kMaxQueries;
using attention::Problem;
using attention::Share;
using attention::Task;
using ir::Dims;

// So few queries would not repay the packing of the keys.
constexpr int64_t kMaxGemvQueries = 8;
// A task with fewer keys, or with fewer queries, would be mostly overhead.
constexpr int64_t kMinKeysPerPart = 256;
constexpr int64_t kMinQueriesPerPart = 12;
// For estimating work: packing the keys costs as much as this many more queries, and the softmax as
// much as this many more features.
constexpr int64_t kPackingAsQueries = 8;
constexpr int64_t kSoftmaxAsFeatures = 16;

// How each key head is divided among tasks.
struct Split {
  Split(const Problem& p, const Threads& threads)
      : heads(p.batch * p.key_heads),
        work(heads * (p.group * p.queries + kPackingAsQueries) * p.keys *
             (p.features + kSoftmaxAsFeatures) / p.softmax->lanes),
        team(team_for(threads, work)) {
    const int64_t splits = splits_per_job(heads, team);
    if (p.gemv && !p.attrs.causal) keys = std::clamp<int64_t>(p.keys / kMinKeysPerPart, 1, splits);
    queries =
        std::min(splits / keys, ceil_div(p.group * p.queries, p.gemv ? 1 : kMinQueriesPerPart));
  }

  int64_t tasks() const { return heads * queries * keys; }
  Share share(int64_t task) const {
    return {task / keys / queries, task / keys % queries, queries};
  }

  int64_t heads;
  int64_t work;
  int64_t team;
  int64_t keys = 1;
  int64_t queries;
};

// Each part of the keys gives every query an output, and then its logsumexp, as one row. The true
// output is their mean, weighted by the exponentials of the logsumexps.
template <class T, class Stored>
void decode_in_parts(const Problem& p, const Routine::Frame& frame, const Threads& threads,
                     const Split& split) {
  const int64_t queries = p.group * p.queries;  // of a key head
  const int64_t row = conflict_free_stride<T>(p.features + 1);
  Workspace workspace;
  T* const memory = workspace.take<T>(split.heads * split.keys * queries * row);
  const auto rows_of = [&](int64_t head, int64_t part) {
    return Matrix<T>{memory + (head * split.keys + part) * queries * row, row, 1};
  };
  run_tasks(threads, split.team, split.tasks(), [&](int64_t i) {
    const Share share = split.share(i);
    Task<T, Stored>(p, frame, share)
        .decode_part(i % split.keys, split.keys, rows_of(share.key_head, i % split.keys));
  });
  const auto merge = [&](int64_t head, int64_t query) {
    const auto row_in = [&](int64_t part) { return rows_of(head, part).at(query, 0); };
    T most = -std::numeric_limits<T>::infinity();
    for (int64_t part = 0; part < split.keys; ++part)
      most = std::max(most, row_in(part)[p.features]);
    // A query whose keys are all hidden gets zeros, as in eager.
    if (std::isinf(most)) most = 0;
    T* const out = row_in(0);
    T total = 0;
    for (int64_t part = 0; part < split.keys; ++part) {
      const T* const from = row_in(part);
      const T weight = std::exp(from[p.features] - most);
      total += weight;
#pragma omp simd
      for (int64_t j = 0; j < p.features; ++j) out[j] = weight * from[j] + (part > 0 ? out[j] : 0);
    }
    if (total == 0) total = 1;
#pragma omp simd
    for (int64_t j = 0; j < p.features; ++j) out[j] /= total;
    const auto place_in = [&](const auto& result) {
      return result.of(head / p.key_heads, head % p.key_heads * p.group + query / p.queries,
                       query % p.queries);
    };
    p.store(Matrix<T>{out, row, 1}, 1, place_in(p.result<Stored>(frame, 0)));
    *place_in(p.result<T>(frame, 1)).data = most + std::log(total);
  };
  run_ranges(threads, split.heads * queries, static_cast<double>(split.keys * p.features),
             [&](int64_t start, int64_t end) {
               for (int64_t i = start; i < end; ++i) merge(i / queries, i % queries);
             });
}

template <class T, class Stored>
void forward(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  const Split split(p, threads);
  if (split.keys > 1) return decode_in_parts<T, Stored>(p, frame, threads, split);
  run_tasks(threads, split.team, split.tasks(), [&](int64_t i) {
    Task<T, Stored> task(p, frame, split.share(i));
    p.gemv ? task.decode() : task.forward();
  });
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
                                         : sums_of(share.key_head, share.part, result);
    };
    const Matrix<T> dk = sums(1);
    const Matrix<T> dv = sums(2);
    Task<T, Stored>(p, frame, share).backward(dk, dv);
    if (parts > 1) return;
    p.store(dk, p.keys, result_of(share.key_head, 1));
    p.store(dv, p.keys, result_of(share.key_head, 2));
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
  const int64_t matrix = round_up(p.keys, p.kernels().nr()) * attention::accumulator_row<float>(p);
  const int64_t scores = kMaxQueries * conflict_free_stride<float>(p.keys);
  const int64_t sums = p.is_forward ? 0 : split.queries > 1 ? split.tasks() : split.team;
  return split.team * 3 * (matrix + scores) + sums * 2 * matrix;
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
  const bool has_mask = std::ssize(operands) == info(node.prim).max_operands;
  return !has_mask || operands.back().dtype == math_type(operands[0].dtype);
}

Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, KernelCache& kernels,
                          const Threads& threads) {
  const bool is_forward = node.prim == ir::Prim::Attention;
  const ir::DType dtype = operands[0].dtype;
  const Dims& q = operands[0].shape;
  const Dims& k = operands[2].shape;
  Problem p{is_forward, ir::AttentionAttrs::unpack(node.attrs),
            dtype,      q[0],
            k[1],       q[1] / k[1],
            q[2],       k[2],
            q[3]};
  for (const ArrayType& x : operands) {
    p.strides.push_back(
        strides_of(x.shape, x.strides, p.strides.size() == p.mask_operand() ? p.keys : p.features));
  }
  for (const ir::Type& type : results) {
    const ir::Strided layout = ir::transposed(type.shape, ir::inverse(p.attrs.order(type.rank())));
    p.strides.push_back(strides_of(layout.shape, layout.strides, 1));
  }
  const bool features_are_contiguous =
      p.strides[0][3] == 1 && p.strides[1][3] == 1 && p.strides[2][3] == 1;
  // Loaded for any number of queries, so that a later size compiles nothing.
  const auto gemv = kernels.routines<GemvKernels>(dtype);
  if (is_forward && features_are_contiguous && p.group * p.queries <= kMaxGemvQueries)
    p.gemv = gemv;
  // Keys and values are read many times. If the processor cannot multiply them as they are, they
  // are widened once, as they are packed.
  const ir::DType wide = math_type(dtype);
  const bool stays_narrow = gemm::find_native_kernel(kernels.target(), dtype) != nullptr;
  gemm::Types types{dtype, dtype, stays_narrow ? dtype : wide, dtype};
  p.of_operands = std::make_shared<const gemm::Plan>(types, kernels);
  types.a = wide;
  p.of_scores = std::make_shared<const gemm::Plan>(types, kernels);
  const auto of_gemv = kernels.routines<SoftmaxKernels>(wide);
  const auto of_tiles = kernels.routines<SoftmaxKernels>(types.precision);
  p.softmax = p.gemv ? of_gemv : of_tiles;
  p.widener = gemm::Packer(dtype, wide, kernels);
  const int64_t scratch_bytes = scratch_elements(p, threads) * size_of(wide);
  const int64_t work = Split(p, threads).work;
  const auto pass = [&]<class T, class Stored>(T, Stored) {
    return is_forward ? forward<T, Stored> : backward<T, Stored>;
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
