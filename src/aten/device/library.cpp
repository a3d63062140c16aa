#include "aten/device/library.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_fft_c2r.h>
#include <ATen/ops/_fft_r2c.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/bmm_cpu_dispatch.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cumsum_cpu_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/max_pool3d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices_backward.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/topk.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "aten/device/host.h"
#include "ir/library.h"

namespace tarry::aten {
namespace {

using ir::Prim;
using Tensors = c10::SmallVector<at::Tensor, 8>;

class IntraOpThreads final : public cpu::Threads {
 public:
  // Within a parallel region, OpenMP gives the count for a nested one.
  int count() const override {
    return at::in_parallel_region() && outer_ > 0 ? outer_ : at::get_num_threads();
  }

  void run(const std::function<void(int)>& work) const override {
    outer_ = count();
    at::parallel_for(0, outer_, 1, [&](int64_t start, int64_t end) {
      for (int64_t i = start; i < end; ++i) work(static_cast<int>(i));
    });
  }

 private:
  static inline thread_local int outer_ = 0;
};

std::optional<at::Tensor> optional(const Tensors& tensors, size_t i) {
  return i < tensors.size() ? std::optional(tensors[i]) : std::nullopt;
}

// ATen picks its kernels and result layouts from its operands' strides.
at::Tensor image(const at::Tensor& x, const ir::WindowAttrs& w) {
  const at::MemoryFormat format = !w.channels_last ? at::MemoryFormat::Contiguous
                                  : x.dim() == 4   ? at::MemoryFormat::ChannelsLast
                                                   : at::MemoryFormat::ChannelsLast3d;
  return with_usual_strides(x, format);
}

at::Tensor with_unit_rows(const at::Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

// A routine's operands and results as tensors. A result is described in ATen's order of
// dimensions, which `order` takes to the graph's.
class Binding {
 public:
  Binding(const std::vector<cpu::ArrayType>& operands, std::vector<ir::Type> results)
      : types_(std::move(results)) {
    for (const cpu::ArrayType& a : operands) {
      // The graph zeroes the strides of extent 1, which BLAS would take for a broadcast.
      Meta& meta = operands_.emplace_back(Meta{to_aten(a.dtype), a.shape, a.strides});
      int64_t next = 1;
      for (size_t d = a.shape.size(); d-- > 0;) {
        if (a.shape[d] == 1) meta.strides[d] = next;
        next = meta.strides[d] * a.shape[d];
      }
    }
  }

  // `compute` takes the operands and then the result, which it fills.
  cpu::Routine into(std::function<void(Tensors&, at::Tensor&)> compute) && {
    return {[operands = std::move(operands_),
             result = result_meta(0, ir::all_dims(types_[0].rank())),
             compute = std::move(compute)](const cpu::Routine::Frame& frame) {
      const HostScope scope;
      Tensors in = borrow_all(operands, frame);
      at::Tensor out = borrow(frame.results[0], result);
      compute(in, out);
    }};
  }

  // `compute` returns new tensors, and undefined ones for what is not wanted.
  cpu::Routine returning(const std::function<ir::Dims(int rank)>& order,
                         std::function<Tensors(Tensors&)> compute) && {
    std::vector<Meta> results;
    for (size_t i = 0; i < types_.size(); ++i)
      results.push_back(result_meta(i, order(types_[i].rank())));
    return {[operands = std::move(operands_), results,
             compute = std::move(compute)](const cpu::Routine::Frame& frame) {
      const HostScope scope;
      Tensors in = borrow_all(operands, frame);
      size_t i = 0;
      for (at::Tensor& out : compute(in)) {
        if (!out.defined()) continue;
        frame.allocated[i] = to_buffer(std::move(out), results[i]);
        ++i;
      }
    }};
  }

 private:
  static Tensors borrow_all(const std::vector<Meta>& operands, const cpu::Routine::Frame& frame) {
    Tensors tensors;
    for (size_t i = 0; i < operands.size(); ++i)
      tensors.push_back(borrow(frame.operands[i], operands[i]));
    return tensors;
  }

  Meta result_meta(size_t i, const ir::Dims& order) const {
    const ir::Strided layout = ir::transposed(types_[i].shape, ir::inverse(order));
    return {to_aten(types_[i].dtype), layout.shape, layout.strides};
  }

  std::vector<Meta> operands_;
  std::vector<ir::Type> types_;
};

template <class... Parts>
Tensors unpack(std::tuple<Parts...> parts) {
  Tensors tensors;
  std::apply([&](auto&... part) { (tensors.push_back(std::move(part)), ...); }, parts);
  return tensors;
}

void matmul(Tensors& in, at::Tensor& out) {
  if (out.dim() == 2) {
    in.size() == 2 ? at::cpu::mm_out(out, in[0], in[1])
                   : at::cpu::addmm_out(out, in[2], in[0], in[1]);
  } else {
    in.size() == 2 ? at::cpu::bmm_out(out, in[0], in[1])
                   : at::cpu::baddbmm_out(out, in[2], in[0], in[1]);
  }
}

Tensors windowed(Prim prim, const ir::WindowAttrs& w, Tensors& in) {
  switch (prim) {
    case Prim::Convolution:
      return unpack(std::tuple(at::convolution(image(in[0], w), image(in[1], w), optional(in, 2),
                                               w.stride, w.padding, w.dilation, w.transposed,
                                               w.output_padding, w.groups)));
    case Prim::ConvolutionBackward: {
      const std::array wanted{(w.wanted & 1) != 0, (w.wanted & 2) != 0, false};
      Tensors gradients = unpack(at::convolution_backward(
          image(in[0], w), image(in[1], w), image(in[2], w), in[0].size(1), w.stride, w.padding,
          w.dilation, w.transposed, w.output_padding, w.groups, wanted));
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (!wanted[i]) gradients[i].reset();
      }
      return gradients;
    }
    case Prim::MaxPool: {
      const auto pool =
          w.size.size() == 2 ? at::max_pool2d_with_indices : at::max_pool3d_with_indices;
      return unpack(pool(image(in[0], w), w.size, w.stride, w.padding, w.dilation, w.ceil_mode));
    }
    default: {
      const auto unpool = w.size.size() == 2 ? at::max_pool2d_with_indices_backward
                                             : at::max_pool3d_with_indices_backward;
      return unpack(std::tuple(unpool(in[0], image(in[1], w), w.size, w.stride, w.padding,
                                      w.dilation, w.ceil_mode, in[2])));
    }
  }
}

Tensors sort(const ir::SortAttrs& s, const ir::Dims& shape, const at::Tensor& x) {
  return unpack(s.partial ? at::topk(x, shape[s.dim], s.dim, s.descending, s.ordered)
                          : at::sort(x, s.ordered, s.dim, s.descending));
}

Tensors fft(const ir::FftAttrs& f, const ir::Dims& shape, const at::Tensor& x) {
  ir::Dims dims = ir::all_dims(static_cast<int>(f.inverse ? shape.size() : shape.size() - 1));
  dims.erase(dims.begin(), dims.end() - f.rank);
  if (!f.inverse) return {at::view_as_real(at::_fft_r2c(x, dims, 0, true))};
  return {at::_fft_c2r(at::view_as_complex(x.clone(at::MemoryFormat::Contiguous)), dims, 0,
                       shape.back())};
}

Tensors attention(Prim prim, const ir::AttentionAttrs& a, Tensors& in) {
  const size_t tensors = prim == Prim::Attention ? 3 : 5;
  for (size_t i = 0; i < tensors; ++i) in[i] = with_unit_rows(in[i]);
  if (prim == Prim::Attention) {
    return unpack(at::_scaled_dot_product_flash_attention_for_cpu(in[0], in[1], in[2], 0, a.causal,
                                                                  optional(in, 3), a.scale));
  }
  return unpack(at::_scaled_dot_product_flash_attention_for_cpu_backward(
      in[0], in[1], in[2], in[3], in[4], in[5], 0, a.causal, optional(in, 6), a.scale));
}

class AtenLibrary final : public cpu::Library {
 public:
  cpu::Routine prepare(const ir::Node& node, std::vector<cpu::ArrayType> operands,
                       std::vector<ir::Type> results) const override {
    const ir::Dims shape = results[0].shape;
    Binding binding(operands, std::move(results));
    const Prim prim = node.prim;
    if (prim == Prim::Matmul) return std::move(binding).into(matmul);
    if (prim == Prim::Cumsum) {
      return std::move(binding).into([dim = node.attrs[0]](Tensors& in, at::Tensor& out) {
        at::cpu::cumsum_out(out, in[0], dim);
      });
    }
    if (prim == Prim::Sort || prim == Prim::Fft) {
      return std::move(binding).returning(
          ir::all_dims, [prim, shape, attrs = node.attrs](Tensors& in) {
            return prim == Prim::Sort ? sort(ir::SortAttrs::unpack(attrs), shape, in[0])
                                      : fft(ir::FftAttrs::unpack(attrs), shape, in[0]);
          });
    }
    if (prim == Prim::Attention || prim == Prim::AttentionBackward) {
      const auto a = ir::AttentionAttrs::unpack(node.attrs);
      return std::move(binding).returning(
          [&](int rank) { return a.order(rank); },
          [prim, a](Tensors& in) { return attention(prim, a, in); });
    }
    const auto w = ir::WindowAttrs::unpack(node.attrs);
    return std::move(binding).returning([&](int rank) { return w.order(rank); },
                                        [prim, w](Tensors& in) { return windowed(prim, w, in); });
  }
};

}  // namespace

const cpu::Threads& threads() {
  static const auto* const instance = new IntraOpThreads;
  return *instance;
}

const cpu::Library& library() {
  static const auto* const instance = new AtenLibrary;
  return *instance;
}

}  // namespace tarry::aten
