// How a GEMM reads its operands, and how it is divided, for the caches and among threads.
//
// A task is a block of rows against a block of columns, over a part of K. It takes K a block at a
// time. For each, it goes through its columns in strips of a few panels, and takes its rows past
// each strip in slabs. One side stays in L2 while the other streams past it:
//   if all of B is packed already, the rows stay, and the strips are narrow;
//   if the task packs its own strip, that stays, and the rows are many (Goto and van de Geijn).
#pragma once

#include "cpu/ops/gemm/plan.h"
#include "cpu/ops/gemm/problem.h"

namespace tarry::cpu::gemm {

enum class AccessToA : uint8_t {
  Staged,   // from a copy, in the form that the kernels need
  Strided,  // where it lies
  Indexed,  // where it lies, through tables of offsets
};

enum class AccessToB : uint8_t {
  Packed,         // all of it, before any task runs
  PackedByTasks,  // a strip at a time
  InPlace,        // by the micro-kernels, which needs contiguous values of N
  Gemv,           // where it lies, by the kernels of gemv.h
};

// Whether GEMV reads B along K, as opposed to along N.
inline bool is_k_major(const Operand& b) {
  return b.columns.stride == 1 && (b.columns.size > 1 || b.rows.stride != 1);
}

// Whether the GEMM has so few rows that GEMV can take it.
bool suits_gemv(const Plan& plan, const Problem& p);

// For each value of K, in vector instructions. Only the comparison with the transpose's matters.
double estimated_cost(const Plan& plan, const Problem& p, bool b_is_packed);

// Into how many parts threads divide K. Each part has accumulators of its own.
int64_t k_parts_for(const Plan& plan, const Problem& p, bool uses_gemv, int64_t team);

struct Blocking {
  // The order of the sums is the same whether or not a copy of B has been kept, so that no bit of a
  // result changes when the copy appears. If none can be kept, the order is free.
  struct Given {
    int64_t team;
    int64_t k_parts;
    bool uses_gemv = false;
    bool b_is_packed = false;
    bool may_keep_b = false;
  };

  Blocking(const Plan& plan, const Problem& p, const PanelFormat& format, const Given& given);

  AccessToA a = AccessToA::Staged;
  AccessToB b = AccessToB::Packed;
  bool accumulates_in_result = false;  // if its dtype and layout allow
  int64_t k_parts;
  int64_t k = 0;           // the most in a block
  int64_t k_per_tile = 0;  // see BlockMatmul
  int64_t mr = 1;
  int64_t streams = 1;  // the panels of a tile, as in MicroKernels
  int64_t slab_rows = 0;
  int64_t strip_columns = 0;
  int64_t row_blocks = 1;
  int64_t column_blocks = 1;
  int64_t rows = 0;  // the most in a block
  int64_t columns = 0;
  int64_t loaded_rows = 0;  // how many of A are staged or indexed at once: a block's, or a slab's

 private:
  void keep_rows_in_cache(const Method& method, const Problem& p, const PanelFormat& format,
                          bool b_is_packed, int64_t team);
  void keep_strip_in_cache(const Problem& p, const PanelFormat& format, bool may_keep_b);
  void divide_among(int64_t team, const Problem& p, const PanelFormat& format);
};

// Each part of K starts at a multiple of this, and so at a step of any kernel.
inline constexpr int64_t kKPartUnit = 64;
// K is taken in blocks if fewer rows than this could stay in L2 whole.
inline constexpr int64_t kMinBlockRows = 128;
// Up to this many rows, reading B from memory is a noticeable share of a GEMM.
inline constexpr int64_t kFewRows = 256;

}  // namespace tarry::cpu::gemm
