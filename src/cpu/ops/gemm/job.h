// One GEMM in one run, as the tasks that blocking.h describes.
#pragma once

#include "cpu/ops/gemm/blocking.h"
#include "cpu/ops/gemm/output.h"
#include "cpu/ops/gemm/packed_matrix.h"
#include "cpu/support/joint_work.h"

namespace tarry::cpu::gemm {

struct Job final : JointWork::Piece {
  struct Task {
    int64_t index;  // in the batch
    Range rows;
    Range columns;
    Range k;
    // Where the accumulators of its first row and column go. Has no data unless they are shared.
    ByteMatrix<std::byte> c;
  };

  // `kept` is the packed B if there is one. The other arguments must outlast the job.
  Job(const Plan& plan, const Problem& problem, const Addresses& addresses, PackedMatrix kept,
      const Blocking::Given& given, const Epilogue* epilogue, bool is_transposed);

  void run(const JointWork::Next& next) const override;
  // If K was divided, adds the parts and stores the result. All the tasks must have run.
  void add_parts(const Threads& threads) const;

  Task task(int64_t number) const;

  const Plan& plan;
  const Problem& problem;
  const Addresses addresses;
  PackedMatrix packed;
  const PanelFormat format;
  const Method& method;
  const Blocking blocking;
  const Output output;
  const int64_t accumulator_bytes;
  const bool is_one_row;

 private:
  ByteMatrix<std::byte> part_of(int64_t index, int64_t part) const;

  int64_t part_row_ = 0;
  runtime::BufferRef parts_;
};

}  // namespace tarry::cpu::gemm
