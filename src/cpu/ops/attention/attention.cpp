// Attention takes a block of queries at a time against all the keys, so that the scores never leave
// the cache: scores = q @ k', weights = softmax(scores), output = weights @ v. The backward pass
// computes the weights again from the saved logsumexp.
//
// A task packs one head's keys and values once, for all the query heads that share them. For a few
// queries, as in decoding, matrix-vector products read them unpacked instead.
#include "cpu/ops/attention/attention.h"

#include "cpu/ops/attention/half_task.h"
#include "cpu/ops/attention/wide_task.h"
#include "cpu/support/parallel.h"

namespace tarry::cpu {
namespace {

using attention::HalfTask;
using attention::kMaxQueries;
using attention::Problem;
using attention::WideTask;
using ir::Dims;

// So few queries would not repay the packing of the keys.
constexpr int64_t kMaxGemvQueries = 8;
// For estimating work: packing the keys costs as much as this many more queries, and the softmax as
// much as this many more features.
constexpr int64_t kPackingAsQueries = 8;
constexpr int64_t kSoftmaxAsFeatures = 16;

// The first task of a key head sums the gradients of its keys and values in results 1 and 2. Each
// other task has two buffers instead, which are added to those afterwards.
template <class T>
void run_wide_backward(const Problem& p, const Routine::Frame& frame, const Threads& threads,
                       int64_t team, int64_t parts) {
  const int64_t heads = p.batch * p.key_heads;
  Workspace workspace;
  const int64_t size = p.keys * p.features;
  T* const buffers = workspace.take<T>(heads * (parts - 1) * 2 * size);
  const auto sums = [&](int64_t task, int64_t result) {
    const int64_t earlier_first_tasks = task / parts + 1;
    const int64_t place = 2 * (task - earlier_first_tasks) + result - 1;
    return Matrix<T>{buffers + place * size, p.features, 1};
  };
  run_tasks(threads, team, heads * parts, [&](int64_t i) {
    WideTask<T> task(p, frame, i, parts);
    if (i % parts == 0) {
      task.backward(task.key_result(1), task.key_result(2));
    } else {
      task.backward(sums(i, 1), sums(i, 2));
    }
  });
  for (int64_t i = 0; i < heads * parts; ++i) {
    if (i % parts == 0) continue;
    const WideTask<T> task(p, frame, i, parts);
    for (const int64_t result : {1, 2})
      add_rows(sums(i, result).read(), p.keys, p.features, task.key_result(result));
  }
}

// Each task sums in float32. One that has a key head to itself rounds its sums at once.
void run_half_backward(const Problem& p, const Routine::Frame& frame, const Threads& threads,
                       int64_t team, int64_t parts) {
  const int64_t tasks = p.batch * p.key_heads * parts;
  const int64_t row = HalfTask::shape_of_key_sums(p).row;
  const int64_t size = HalfTask::rows_of_key_sums(p) * row;
  const auto sums = [&](float* buffers, int64_t result) {
    return Matrix<float>{buffers + (result - 1) * size, row, 1};
  };
  const auto finish = [&](const HalfTask& task, float* buffers) {
    for (const int64_t result : {1, 2}) {
      for (int64_t part = 1; part < parts; ++part) {
        add_rows(sums(buffers + part * 2 * size, result).read(), p.keys, p.features,
                 sums(buffers, result));
      }
      task.narrow(sums(buffers, result).read(), p.keys, task.key_result(result));
    }
  };
  Workspace shared;
  auto* const all = shared.take<float>(parts > 1 ? tasks * 2 * size : 0);
  run_tasks(threads, team, tasks, [&](int64_t i) {
    Workspace own;
    float* const buffers = parts > 1 ? all + i * 2 * size : own.take<float>(2 * size);
    HalfTask task(p, frame, i, parts);
    task.backward(sums(buffers, 1), sums(buffers, 2));
    if (parts == 1) finish(task, buffers);
  });
  for (int64_t i = 0; i < tasks && parts > 1; i += parts)
    finish(HalfTask(p, frame, i, parts), all + i * 2 * size);
}

template <class Task>
void run(const Problem& p, const Routine::Frame& frame, const Threads& threads) {
  const int64_t heads = p.batch * p.key_heads;
  const int64_t team =
      team_for(threads, heads * (p.group * p.queries + kPackingAsQueries) * p.keys *
                            (p.features + kSoftmaxAsFeatures) / p.softmax->lanes);
  const int64_t parts = std::min(splits_per_job(heads, team), p.group * p.queries);
  if (p.is_forward) {
    run_tasks(threads, team, heads * parts, [&](int64_t i) { Task(p, frame, i, parts).forward(); });
  } else if constexpr (std::is_same_v<Task, HalfTask>) {
    run_half_backward(p, frame, threads, team, parts);
  } else {
    run_wide_backward<typename Task::Sum>(p, frame, threads, team, parts);
  }
}

// Each thread packs up to three matrices of keys or values, and holds up to three blocks of scores.
// In the backward pass it may also sum the gradients of every head's keys and values on its own.
int64_t scratch_elements(const Problem& p, int64_t team) {
  const int64_t lanes = p.softmax->lanes;
  const int64_t heads = p.batch * p.key_heads;
  const int64_t matrix = round_up(p.keys, lanes) * round_up(p.features, lanes);
  const int64_t scores = kMaxQueries * conflict_free_stride<float>(p.keys);
  const int64_t sums = p.is_forward ? 0 : splits_per_job(heads, team) * heads * 2 * matrix;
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
  const bool has_mask = std::ssize(operands) == info(node.prim).max_operands;
  return !has_mask || operands.back().dtype == math_type(operands[0].dtype);
}

Routine prepare_attention(const ir::Node& node, const std::vector<ArrayType>& operands,
                          const std::vector<ir::Type>& results, KernelCache& kernels,
                          const Threads& threads) {
  const bool forward = node.prim == ir::Prim::Attention;
  const ir::DType dtype = operands[0].dtype;
  const Dims& q = operands[0].shape;
  const Dims& k = operands[2].shape;
  Problem p{
      forward, ir::AttentionAttrs::unpack(node.attrs), dtype, q[0], k[1], q[1] / k[1], q[2], k[2],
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
  if (forward && features_are_contiguous && p.group * p.queries <= kMaxGemvQueries)
    p.gemv = kernels.routines<GemvKernels>(dtype);
  p.blocks.transposer = kernels.routines<Transposer>(math_type(dtype));
  p.softmax = kernels.routines<SoftmaxKernels>(math_type(dtype));
  if (is_half(dtype)) {
    HalfTask::prepare(p, kernels);
  } else {
    p.blocks.tiles = kernels.routines<TileKernels>(dtype);
  }
  const int64_t scratch_bytes = scratch_elements(p, threads.count()) * size_of(math_type(dtype));
  const auto body = is_half(dtype)            ? run<HalfTask>
                    : dtype == ir::DType::F32 ? run<WideTask<float>>
                                              : run<WideTask<double>>;
  return {.run = [p = std::move(p), threads = &threads,
                  body](const Routine::Frame& frame) { body(p, frame, *threads); },
          .scratch_bytes = scratch_bytes,
          .is_given_results = true};
}

}  // namespace tarry::cpu
