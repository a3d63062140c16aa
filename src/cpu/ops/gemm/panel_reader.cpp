#include "cpu/ops/gemm/panel_reader.h"

#include "cpu/codegen/emit.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

Reg i32(int64_t value) { return integer(value, "i32"); }

}  // namespace

PanelReader::PanelReader(RoutineEmitter& e, Packing packing, int vectors)
    : e_(e),
      packing_(packing),
      vectors_(vectors),
      row_bytes_(int64_t{vectors} * e.target.vector_bytes),
      cursor_(e.variable({"null", "ptr"})),
      prefetched_(e.variable(e.reread(offsetof(TileCall, prefetch), "ptr"))) {}

void PanelReader::for_panels(const std::function<void(const Reg&)>& body) {
  e_.loop(integer(0), e_.reread(offsetof(TileCall, panels), "i64"), 1, [&](const Reg& panel) {
    panel_start_ = e_.op("mul", panel, e_.reread(offsetof(TileCall, panel_bytes), "i64"));
    e_.set(cursor_, past(e_.reread(offsetof(TileCall, elements), "ptr"), panel_start_));
    body(
        past(e_.reread(offsetof(TileCall, sums), "ptr"), e_.op("mul", panel, integer(row_bytes_))));
  });
}

void PanelReader::for_groups(const std::function<void(const Reg&)>& body) {
  e_.loop(integer(0), e_.reread(offsetof(TileCall, groups), "i64"), 1, [&](const Reg& group) {
    group_ = group;
    body(group);
  });
}

void PanelReader::for_steps(int64_t depth, const std::function<void()>& body) {
  walk_group(depth, [&] {
    prefetch();
    body();
  });
}

void PanelReader::preview_steps(int64_t depth, const std::function<void()>& body) {
  const Reg start = e_.get(cursor_);
  walk_group(depth, body);
  e_.set(cursor_, start);
}

void PanelReader::walk_group(int64_t depth, const std::function<void()>& body) {
  const int64_t step_bytes = depth * bits_of(packing_) / 32 * row_bytes_;
  const Reg steps = e_.reread(offsetof(TileCall, steps), "i64");
  const Reg end = past(e_.get(cursor_), e_.op("mul", steps, integer(step_bytes)));
  e_.repeat([&] {
    body();
    e_.set(cursor_, e_.opaque(past(e_.get(cursor_), step_bytes)));
    return e_.compare("icmp ne", e_.get(cursor_), end);
  });
}

void PanelReader::prefetch() {
  const Reg end = past(e_.get(prefetched_), e_.reread(offsetof(TileCall, prefetch_bytes), "i64"));
  e_.repeat([&] {
    e_.prefetch(e_.get(prefetched_), 2);
    e_.set(prefetched_, e_.opaque(past(e_.get(prefetched_), kCacheLineBytes)));
    return e_.compare("icmp ult", e_.get(prefetched_), end);
  });
  e_.set(prefetched_, end);
}

Reg PanelReader::parameters(size_t member, int v) {
  const Reg row =
      past(past(e_.reread(member, "ptr"), panel_start_), e_.op("mul", group_, integer(row_bytes_)));
  return e_.vector(past(row, int64_t{v} * e_.target.vector_bytes));
}

void PanelReader::load_decoding() {
  if (!is_integer(packing_)) return;
  const Reg offset =
      e_.splat(e_.cast("sitofp", e_.reread(offsetof(TileCall, offset), "i64"), "float"), e_.lanes);
  const Reg are_added =
      e_.compare("icmp ne", e_.reread(offsetof(TileCall, zeros_are_added), "i64"), integer(0));
  decodings_.clear();
  for (int v = 0; v < vectors_; ++v) {
    const Writer::Variable zero = e_.variable(offset);
    const Writer::Variable scale = e_.variable(e_.constant(1));
    const Writer::Variable addend = e_.variable(e_.constant(-0.0));
    e_.when(has(offsetof(TileCall, scales)), [&] { e_.set(scale, scales(v)); });
    e_.when(has(offsetof(TileCall, zeros)), [&] {
      const Reg given = zeros(v);
      e_.set(zero, e_.select(are_added, offset, e_.op("fadd", given, offset)));
      e_.set(addend, e_.select(are_added, given, addend.like));
    });
    decodings_.push_back({e_.get(zero), e_.get(scale), e_.get(addend)});
  }
}

Reg PanelReader::address(int row, int v) {
  return past(e_.get(cursor_), row * row_bytes_ + int64_t{v} * e_.target.vector_bytes);
}

Reg PanelReader::bytes(int half, int v) {
  if (packing_ == Packing::I8) return words(half, v);
  return e_.op("and", e_.op("lshr", words(0, v), i32(int64_t{4} * half)), i32(0x0f0f0f0f));
}

Reg PanelReader::floats(int k, int v) {
  Reg number;
  const int64_t byte = k % 4;
  switch (packing_) {
    case Packing::F32: return e_.vector(address(k, v));
    case Packing::BF16: {
      const Reg pair = words(k / 2, v);
      const Reg top = k % 2 == 0 ? e_.op("shl", pair, i32(16)) : e_.op("and", pair, i32(-65536));
      return e_.cast("bitcast", top, "float");
    }
    case Packing::F16: {
      const Reg half = e_.op("lshr", words(k / 2, v), i32(int64_t{16} * (k % 2)));
      return emit_pointwise(e_, ir::Prim::Convert, ir::DType::F16, ir::DType::F32,
                            {e_.cast("trunc", half, "i16")}, e_.target);
    }
    case Packing::I8:
      number = e_.op("ashr", e_.op("shl", words(k / 4, v), i32(24 - 8 * byte)), i32(24));
      break;
    case Packing::U4:
      number = e_.op("and", e_.op("lshr", words(0, v), i32(8 * byte + k - byte)), i32(15));
      break;
  }
  const Decoding& d = decodings_[v];
  return e_.intrinsic(
      "fmuladd", {e_.op("fsub", e_.cast("sitofp", number, "float"), d.zero), d.scale, d.addend});
}

}  // namespace tarry::cpu::gemm
