#include "cpu/ops/attention/half_task.h"

namespace tarry::cpu::attention {
namespace {

using ir::DType;

const gemm::Method& method_of(const gemm::Plan& plan) {
  return plan.method(plan.format(1).packing, kMaxQueries);
}

int64_t tile_height(const Problem& p) { return method_of(*p.of_scores).kernels->kind.most_rows(); }
int64_t tile_width(const Problem& p) { return p.of_scores->format(1).width; }

template <class T>
gemm::Source rows_of(Matrix<const T> x, DType dtype, int64_t rows, int64_t columns) {
  return {dtype, {rows, x.row}, {columns, x.column}};
}

template <class T>
auto* bytes_of(Matrix<T> x) {
  return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>*>(
      x.data);
}

}  // namespace

// Keys and values are read many times. If the processor cannot multiply them as they are, they are
// widened once, as they are packed.
void HalfTask::prepare(Problem& p, KernelCache& kernels) {
  const bool stays_narrow = p.dtype == DType::BF16 && kernels.target().has_bfloat16_dots;
  gemm::Types types{p.dtype, p.dtype, stays_narrow ? p.dtype : DType::F32, p.dtype};
  p.of_operands = std::make_shared<const gemm::Plan>(types, kernels);
  types.a = DType::F32;
  p.of_scores = std::make_shared<const gemm::Plan>(types, kernels);
  p.softmax = kernels.routines<SoftmaxKernels>(p.gemv ? DType::F32 : types.precision);
  p.widener = gemm::packer_for(p.dtype, DType::F32, kernels);
}

Matrix<float> HalfTask::shape_of_key_sums(const Problem& p) {
  return {nullptr, conflict_free_stride<float>(round_up(p.features, tile_width(p))), 1};
}

int64_t HalfTask::rows_of_key_sums(const Problem& p) { return round_up(p.keys, tile_height(p)); }

HalfTask::HalfTask(const Problem& p, const Routine::Frame& frame, int64_t number, int64_t parts)
    : Task(p, frame, number, parts, tile_height(p), tile_width(p)) {}

HalfTask::Packed HalfTask::pack(Matrix<const uint16_t> b, int64_t depth, int64_t columns,
                                Workspace& workspace) const {
  const gemm::PanelFormat format = p_.of_operands->format(depth);
  const int64_t bytes = ceil_div(columns, format.width) * format.panel_bytes();
  auto* const data = workspace.take<std::byte>(bytes);
  if (format.depth() > depth || columns % format.width != 0) std::memset(data, 0, bytes);
  p_.of_operands->packer.to_panels(rows_of(b.transposed(), p_.dtype, columns, depth), bytes_of(b),
                                   {0, columns}, {0, depth},
                                   {data, format.width, format.panel_bytes()});
  return {format, data};
}

template <class A>
void HalfTask::multiply(Matrix<const A> a, const Packed& b, Matrix<float> sums, int64_t rows,
                        int64_t columns, int64_t depth, bool accumulates) const {
  const gemm::Plan& plan = std::is_same_v<A, float> ? *p_.of_scores : *p_.of_operands;
  const int64_t padded = plan.format(depth).depth();
  Workspace workspace;
  gemm::StagedRows staged(method_of(plan), b.format, rows, padded, workspace);
  staged.stage(rows_of(a, plan.types.a, rows, depth), bytes_of(a), {0, rows}, {0, padded});
  if (accumulates) staged.clear_spare_rows(rows);
  multiply(staged, b, sums, rows, columns, accumulates);
}

void HalfTask::multiply(const gemm::StagedRows& a, const Packed& b, Matrix<float> sums,
                        int64_t rows, int64_t columns, bool accumulates) {
  gemm::PrefetchStream none;
  a.multiply({0, rows}, {b.data, &b.format, ceil_div(columns, b.format.width)}, bytes_of(sums),
             sums.row, accumulates, none);
}

Matrix<float> HalfTask::new_rows() {
  Matrix<float> rows = shape_of_key_sums(p_);
  rows.data = workspace_.take<float>(block_rows_ * rows.row);
  return rows;
}

Matrix<const float> HalfTask::widen(Matrix<const uint16_t> x, int64_t rows,
                                    Matrix<float> to) const {
  p_.widener.to_lines(rows_of(x, p_.dtype, rows, p_.features), bytes_of(x), {0, rows},
                      {0, p_.features}, bytes_of(to), to.row * gemm::kWordBytes);
  return to.read();
}

void HalfTask::narrow(Matrix<const float> sums, int64_t rows, Matrix<uint16_t> to) const {
  const gemm::Finisher::Call call{bytes_of(sums), sums.row, bytes_of(to),
                                  to.row,         rows,     p_.features};
  p_.of_scores->finisher->run(&call);
}

void HalfTask::forward() {
  const Matrix<float> out = new_rows();
  if (p_.gemv) {
    const Matrix<float> q = new_rows();
    return for_blocks([&](const QueryBlock& b) {
      attend_by_gemv(b, widen(rows_in(operand(0), b), b.rows, q), out);
      narrow(out.read(), b.rows, rows_in(result(0), b));
    });
  }
  const gemm::TileScope scope(*method_of(*p_.of_scores).kernels);
  const int64_t count = keys_to_pack();
  const Packed keys =
      pack(operand(1).of(batch_, key_head_).transposed(), p_.features, count, workspace_);
  const Packed values = pack(operand(2).of(batch_, key_head_), count, p_.features, workspace_);
  for_blocks([&](const QueryBlock& b) {
    multiply(rows_in(operand(0), b), keys, scores_, b.rows, b.keys, p_.features);
    const int64_t depth = p_.of_scores->format(b.keys).depth();
    const gemm::Method& method = method_of(*p_.of_scores);
    Workspace workspace;
    gemm::StagedRows weights(method, values.format, b.rows, depth, workspace);
    softmax(b, weights.data(), weights.stride(), depth);
    weights.complete(b.rows);
    multiply(weights, values, out, b.rows, p_.features, false);
    normalise(b, out);
    narrow(out.read(), b.rows, rows_in(result(0), b));
  });
}

void HalfTask::backward(Matrix<float> dk, Matrix<float> dv) {
  const gemm::TileScope scope(*method_of(*p_.of_scores).kernels);
  const Matrix<const uint16_t> k = operand(2).of(batch_, key_head_);
  const Packed keys = pack(k.transposed(), p_.features, p_.keys, workspace_);
  const Packed key_rows = pack(k, p_.keys, p_.features, workspace_);
  const Packed values =
      pack(operand(3).of(batch_, key_head_).transposed(), p_.features, p_.keys, workspace_);
  const Matrix<float> gradients = new_block();
  const std::array rows{new_rows(), new_rows()};
  for (const Matrix<float>& sums : {dk, dv})
    std::fill_n(sums.data, rows_of_key_sums(p_) * sums.row, 0.F);
  for_blocks([&](const QueryBlock& b) {
    const Matrix<const uint16_t> grad = rows_in(operand(0), b);
    const Matrix<const uint16_t> q = rows_in(operand(1), b);
    multiply(q, keys, scores_, b.rows, b.keys, p_.features);
    multiply(grad, values, gradients, b.rows, b.keys, p_.features);
    softmax_backward(b, gradients, widen(grad, b.rows, rows[0]),
                     widen(rows_in(operand(4), b), b.rows, rows[1]));
    multiply(gradients.read(), key_rows, rows[0], b.rows, p_.features, b.keys);
    narrow(rows[0].read(), b.rows, rows_in(result(0), b));
    // sums += weights' @ x
    const auto accumulate = [&](Matrix<float> weights, Matrix<const uint16_t> x,
                                Matrix<float> sums) {
      Workspace workspace;
      multiply(weights.read().transposed(), pack(x, b.rows, p_.features, workspace), sums, b.keys,
               p_.features, b.rows, true);
    };
    accumulate(scores_, grad, dv);
    accumulate(gradients, q, dk);
  });
}

}  // namespace tarry::cpu::attention
