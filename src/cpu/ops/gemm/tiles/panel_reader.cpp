#include "cpu/ops/gemm/tiles/panel_reader.h"

#include "cpu/codegen/emit.h"
#include "cpu/support/blocks.h"

namespace tarry::cpu::gemm {
namespace {

// A byte is decoded from the top of its lane, where one instruction puts it with its sign.
constexpr double kTopByte = 1 << 24;

Reg i32(int64_t value) { return integer(value, "i32"); }

}  // namespace

PanelReader::PanelReader(RoutineEmitter& e, const KernelDescriptor& kernel, const TileShape& shape)
    : e_(e),
      kernel_(kernel),
      shape_(shape),
      width_bytes_(int64_t{shape.vectors} / shape.panels * e.target.vector_bytes),
      lane_row_bytes_(width_bytes_ * kernel.rows_at_once()),
      row_bytes_(shape.b_is_strided ? e.number(offsetof(TileCall, b_row))
                                    : integer(lane_row_bytes_)),
      cursor_(e.variable({"null", "ptr"})),
      prefetched_(e.variable(e.reread(offsetof(TileCall, prefetch), "ptr"))) {}

void PanelReader::for_panels(const std::function<void(const Reg&)>& body) {
  e_.loop(integer(0), e_.reread(offsetof(TileCall, panels), "i64"), shape_.panels,
          [&](const Reg& panel) {
            panel_start_ = e_.op("mul", panel, e_.reread(offsetof(TileCall, panel_bytes), "i64"));
            e_.set(cursor_, e_.past(e_.reread(offsetof(TileCall, elements), "ptr"), panel_start_));
            body(e_.past(e_.reread(offsetof(TileCall, c), "ptr"),
                         e_.op("mul", panel, integer(width_bytes_))));
          });
}

void PanelReader::for_groups(const std::function<void(const Reg&)>& body) {
  if (kernel_.takes_any_shape()) return body(integer(0));
  e_.loop(integer(0), e_.reread(offsetof(TileCall, groups), "i64"), 1, [&](const Reg& group) {
    group_ = group;
    body(group);
  });
}

void PanelReader::for_steps(const std::function<void(int)>& body) {
  const int step = std::max(kernel_.k_step, kUnrolledK);
  const auto k = [&] { return e_.reread(offsetof(TileCall, k), "i64"); };
  const auto unrolled = [&] {
    shape_.panels == 1 ? prefetch() : prefetch_own_panels(step);
    body(step);
  };
  if (!kernel_.takes_any_shape()) return walk(step, k(), unrolled);
  const Reg whole = e_.op("and", k(), integer(-step));
  e_.when(e_.compare("icmp ne", whole, integer(0)), [&] { walk(step, whole, unrolled); });
  const Reg rest = e_.op("and", k(), integer(step - 1));
  e_.when(e_.compare("icmp ne", rest, integer(0)), [&] { walk(1, rest, [&] { body(1); }); });
}

void PanelReader::preview_steps(const std::function<void()>& body) {
  const Reg start = e_.get(cursor_);
  walk(kernel_.k_step, e_.reread(offsetof(TileCall, k), "i64"), body);
  e_.set(cursor_, start);
}

void PanelReader::walk(int step, const Reg& k, const std::function<void()>& body) {
  const Reg rows = e_.op("udiv", k, integer(kernel_.kr));
  const Reg end = e_.past(e_.get(cursor_), e_.op("mul", rows, row_bytes_));
  e_.repeat([&] {
    rows_ = {e_.get(cursor_)};
    body();
    e_.set(cursor_, e_.opaque(address(step / kernel_.kr, 0)));
    return e_.compare("icmp ne", e_.get(cursor_), end);
  });
}

void PanelReader::prefetch() {
  const Reg end =
      e_.past(e_.get(prefetched_), e_.reread(offsetof(TileCall, prefetch_bytes), "i64"));
  e_.repeat([&] {
    e_.prefetch(e_.get(prefetched_), 2);
    e_.set(prefetched_, e_.opaque(e_.past(e_.get(prefetched_), kCacheLineBytes)));
    return e_.compare("icmp ult", e_.get(prefetched_), end);
  });
  e_.set(prefetched_, end);
}

// Past the end of its panel, each stream goes on in the one that it takes next.
void PanelReader::prefetch_own_panels(int step) {
  const Reg distance = e_.reread(offsetof(TileCall, stream_distance), "i64");
  e_.when(e_.compare("icmp ne", distance, integer(0)), [&] {
    const Reg panel = e_.number(offsetof(TileCall, panel_bytes));
    const Reg k =
        e_.op("mul", e_.number(offsetof(TileCall, groups)), e_.number(offsetof(TileCall, k)));
    const Reg bytes = e_.op("mul", k, integer(lane_row_bytes_ / kernel_.kr));
    const Reg end = e_.past(e_.past(e_.pointer(offsetof(TileCall, elements)), panel_start_), bytes);
    const Reg near = e_.past(e_.get(cursor_), distance);
    const Reg ahead = e_.select(e_.compare("icmp ult", near, end), near,
                                e_.past(near, e_.op("mul", panel, integer(shape_.panels - 1))));
    for (int p = 0; p < shape_.panels; ++p) {
      const auto first = static_cast<int>(p * lane_row_bytes_ / e_.target.vector_bytes);
      for (int64_t at = 0; at < step / kernel_.kr * lane_row_bytes_; at += kCacheLineBytes)
        e_.prefetch(e_.past(vector_in(ahead, first, lane_row_bytes_), at), 2);
    }
  });
}

Reg PanelReader::vector_in(const Reg& row, int v, int64_t bytes) {
  const auto in_panel = static_cast<int>(bytes / e_.target.vector_bytes);
  Reg place = e_.past(row, int64_t{v % in_panel} * e_.target.vector_bytes);
  if (v < in_panel) return place;
  return e_.past(place,
                 e_.op("mul", e_.number(offsetof(TileCall, panel_bytes)), integer(v / in_panel)));
}

Reg PanelReader::parameters(size_t member, int v) {
  const Reg row = e_.past(e_.past(e_.reread(member, "ptr"), panel_start_),
                          e_.op("mul", group_, integer(width_bytes_)));
  return e_.vector(vector_in(row, v, width_bytes_));
}

Reg PanelReader::byte_zeros(int v) {
  const Reg row = e_.past(e_.past(e_.reread(offsetof(TileCall, zeros), "ptr"), panel_start_),
                          e_.op("mul", group_, integer(width_bytes_ / kParameterBytes)));
  return e_.cast("sext", e_.load(e_.past(row, int64_t{v} * e_.lanes), "i8", e_.lanes), "i32");
}

void PanelReader::with_decoding(const std::function<void()>& body) {
  if (!is_integer(kernel_.b)) return body();
  load_decoding();
  if (kernel_.b != Packing::I8) return body();
  const Reg is_shifted =
      e_.op("or", has(offsetof(TileCall, zeros)),
            e_.compare("icmp ne", e_.reread(offsetof(TileCall, offset), "i64"), integer(0)));
  e_.when(is_shifted, body);
  for (Decoding& decoding : decodings_) decoding.zero = {};
  e_.when(e_.op("xor", is_shifted, integer(1, "i1")), body);
}

void PanelReader::load_decoding() {
  const double unit = kernel_.b == Packing::I8 ? kTopByte : 1;
  const Reg offset =
      e_.splat(e_.cast("sitofp", e_.reread(offsetof(TileCall, offset), "i64"), "float"), e_.lanes);
  const Reg are_added =
      e_.compare("icmp ne", e_.reread(offsetof(TileCall, zeros_are_added), "i64"), integer(0));
  decodings_.clear();
  for (int v = 0; v < shape_.vectors; ++v) {
    const Writer::Variable zero = e_.variable(offset);
    const Writer::Variable scale = e_.variable(e_.constant(1));
    const Writer::Variable addend = e_.variable(e_.constant(-0.0));
    e_.when(has(offsetof(TileCall, scales)), [&] { e_.set(scale, scales(v)); });
    e_.when(has(offsetof(TileCall, zeros)), [&] {
      const Reg given = zeros(v);
      e_.set(zero, e_.select(are_added, offset, e_.op("fadd", given, offset)));
      e_.set(addend, e_.select(are_added, given, addend.like));
    });
    decodings_.push_back({e_.op("fmul", e_.get(zero), e_.constant(unit)),
                          e_.op("fmul", e_.get(scale), e_.constant(1 / unit)), e_.get(addend)});
  }
}

Reg PanelReader::address(int row, int v) {
  while (std::ssize(rows_) <= row) {
    const Reg next = e_.past(rows_.back(), row_bytes_);
    rows_.push_back(shape_.b_is_strided ? e_.opaque(next) : next);
  }
  return vector_in(rows_[row], v, lane_row_bytes_);
}

Reg PanelReader::bytes(int row, int v) {
  if (kernel_.b == Packing::I8) return lanes(row, v);
  const Reg both = lanes(row / 2, v);
  // Only Arm can shift bytes, which saves it the mask.
  if (e_.target.is_x86 || row % 2 == 0)
    return e_.op("and", e_.op("lshr", both, i32(int64_t{4} * (row % 2))), i32(0x0f0f0f0f));
  const Reg high = e_.op("lshr", e_.reinterpret(both, "i8", 4 * e_.lanes), integer(4, "i8"));
  return e_.reinterpret(high, "i32", e_.lanes);
}

Reg PanelReader::at_top(const Reg& x, int byte) {
  if (byte == 0) return e_.op("shl", x, i32(24));
  if (byte == 3) return e_.op("and", x, i32(-(1 << 24)));
  const int count = 4 * e_.lanes;
  std::vector<int> picks(count, count);
  for (int i = 0; i < count; i += 4) picks[i + 3] = i + byte;
  const Reg bytes =
      e_.shuffle(e_.reinterpret(x, "i8", count), {"zeroinitializer", "i8", count}, picks);
  return e_.reinterpret(bytes, "i32", e_.lanes);
}

Reg PanelReader::floats(int k, int v) {
  Reg number;
  const int64_t byte = k % 4;
  switch (kernel_.b) {
    case Packing::F64:
    case Packing::F32: return e_.vector(address(k, v));
    case Packing::BF16: {
      const Reg pair = lanes(k / 2, v);
      const Reg top = k % 2 == 0 ? e_.op("shl", pair, i32(16)) : e_.op("and", pair, i32(-65536));
      return e_.cast("bitcast", top, "float");
    }
    case Packing::F16: {
      const Reg half = e_.op("lshr", lanes(k / 2, v), i32(int64_t{16} * (k % 2)));
      return emit_pointwise(e_, ir::Prim::Convert, ir::DType::F16, ir::DType::F32,
                            {e_.cast("trunc", half, "i16")}, e_.target);
    }
    case Packing::I8: number = at_top(lanes(k / 4, v), k % 4); break;
    case Packing::U4:
      number = e_.op("and", e_.op("lshr", lanes(0, v), i32(8 * byte + k - byte)), i32(15));
      break;
  }
  const Decoding& d = decodings_[v];
  number = e_.cast("sitofp", number, "float");
  if (!d.zero) return e_.op("fmul", number, d.scale);
  return e_.intrinsic("fmuladd", {e_.op("fsub", number, d.zero), d.scale, d.addend});
}

}  // namespace tarry::cpu::gemm
