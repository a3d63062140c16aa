#include "aten/distributed/process_group.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <algorithm>

#include "aten/device/device.h"
#include "aten/distributed/connection.h"
#include "aten/distributed/reduction.h"
#include "ir/text.h"

namespace tarry::aten {
namespace {

using c10d::ReduceOp;
using ir::Prim;
using Lists = std::vector<Tensors>;
using Sizes = std::vector<int64_t>;

WorkRef done(Tensors result) { return Work::of_collective(std::move(result)); }

// A call on the host's tensors is Gloo's own, with all that it can do: sparse tensors, and work in
// the background. What Gloo lacks (strides, scaled sums, other shapes) goes the device's way.
bool suits_gloo(const at::Tensor& x) {
  return x.is_cpu() && (x.is_sparse() || (x.is_contiguous() && !x.is_conj() && !x.is_neg()));
}
bool suits_gloo(const ReduceOp& op) { return op.op_ != ReduceOp::PREMUL_SUM; }
template <class T>
bool suits_gloo(const std::vector<T>& list) {
  return std::ranges::all_of(list, [](const T& each) { return suits_gloo(each); });
}
template <class... Parts>
bool all_suit_gloo(const Parts&... parts) {
  return (suits_gloo(parts) && ...);
}

bool differ_in_first_size_alone(const at::Tensor& a, const at::Tensor& b) {
  return a.dim() > 0 && a.dim() == b.dim() && a.sizes().slice(1) == b.sizes().slice(1);
}

bool have_one_shape(const Tensors& some, const Tensors& others) {
  const auto is_like_first = [&](const at::Tensor& x) { return x.sizes() == some.at(0).sizes(); };
  return std::ranges::all_of(some, is_like_first) && std::ranges::all_of(others, is_like_first);
}

const at::Tensor& only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "Expected one tensor, but got ", tensors.size());
  return tensors[0];
}

at::Tensor flattened(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.scalar_type() == tensors[0].scalar_type(), "Expected tensors of one dtype, ",
                "but got ", tensors[0].scalar_type(), " and ", tensor.scalar_type());
  }
  return at::cat(c10::fmap(tensors, [](const at::Tensor& t) { return t.reshape({-1}); }));
}

Sizes element_counts(const Tensors& tensors) {
  return c10::fmap(tensors, [](const at::Tensor& t) { return t.numel(); });
}

void unflatten(const at::Tensor& flat, const Tensors& tensors) {
  const Tensors parts = flat.split_with_sizes(element_counts(tensors));
  for (size_t i = 0; i < parts.size(); ++i) tensors[i].copy_(parts[i].view(tensors[i].sizes()));
}

// Its own ops on the caller's tensors are no part of the caller's computation.
using Unseen = at::AutoDispatchBelowADInplaceOrView;

class Group final : public c10d::Backend {
 public:
  Group(const c10::intrusive_ptr<Gloo>& gloo, std::shared_ptr<pjrt::Group> devices)
      : c10d::Backend(gloo->getRank(), gloo->getSize()),
        connection_(std::make_shared<Connection>(gloo)),
        devices_(std::move(devices)) {}
  ~Group() override { close(); }

  const std::string getBackendName() const override { return "xla"; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    gloo()->setTimeout(timeout);
    if (devices_) devices_->timeout = timeout;
  }
  void setSequenceNumberForGroup() override { gloo()->setSequenceNumberForGroup(); }
  uint64_t getSequenceNumberForGroup() override { return gloo()->getSequenceNumberForGroup(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo()->getBackendOptions(); }
  void abort() override { close(); }

  void shutdown() override {
    finish_collectives();
    close();
  }

  WorkRef barrier(const c10d::BarrierOptions& options) override {
    return idle_gloo()->barrier(options);
  }

  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override {
    idle_gloo()->monitoredBarrier(options, wait_for_all);
  }

  WorkRef broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    if (suits_gloo(tensors)) return idle_gloo()->broadcast(tensors, options);
    const int64_t root = checked(options.rootRank);
    in_place(
        "broadcast", {concat("root=", root)}, only(tensors),
        [root](Gloo& gloo, Tensors& x, Tensors&) { return gloo.broadcast(x, {root}); },
        devices_ ? [&](const ir::Expr& x) { return ir::broadcast(devices_, x, root == rank_); }
                 : CollectiveLowering());
    return done(tensors);
  }

  WorkRef allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (all_suit_gloo(tensors, options.reduceOp)) return idle_gloo()->allreduce(tensors, options);
    const Unseen unseen;
    const Reduction how(options.reduceOp, size_);
    tensors[0].copy_(how.before(only(tensors)));
    in_place(
        "all_reduce", {how.setting()}, tensors[0],
        [op = how.kind()](Gloo& gloo, Tensors& x, Tensors&) { return gloo.allreduce(x, {op}); },
        lowering(Prim::AllReduce, how.combiner()));
    how.after(tensors[0]);
    return done(tensors);
  }

  WorkRef allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    if (all_suit_gloo(tensors, options.reduceOp))
      return idle_gloo()->allreduce_coalesced(tensors, options);
    const Unseen unseen;
    Tensors flat{flattened(tensors)};
    allreduce(flat, options)->wait();
    unflatten(flat[0], tensors);
    return done(tensors);
  }

  WorkRef reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Unseen unseen;
    const Reduction how(options.reduceOp, size_);
    const int64_t root = checked(options.rootRank);
    // Gloo leaves partial sums on the other ranks, so they give it a copy.
    if (suits_gloo(tensors) && how.kind() == options.reduceOp.op_) {
      Tensors own{root == rank_ ? only(tensors) : only(tensors).clone()};
      return idle_gloo()->reduce(own, options);
    }
    const at::Tensor sum = how.before(only(tensors)).clone();
    in_place(
        "reduce", {how.setting(), concat("root=", root)}, sum,
        [op = how.kind(), root](Gloo& gloo, Tensors& x, Tensors&) {
          return gloo.reduce(x, {op, root});
        },
        lowering(Prim::AllReduce, how.combiner()));
    if (root == rank_) how.after(tensors[0].copy_(sum));
    return done(tensors);
  }

  WorkRef allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    if (all_suit_gloo(outputs, inputs)) return idle_gloo()->allgather(outputs, inputs, options);
    run(
        "all_gather", {}, inputs, one_for_each_rank(outputs, only(inputs)),
        [](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists{out};
          return gloo.allgather(lists, in);
        },
        lowering(Prim::AllGather));
    return done(outputs[0]);
  }

  WorkRef _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    require_share(output, input);
    if (all_suit_gloo(output, input) && differ_in_first_size_alone(output, input))
      return idle_gloo()->_allgather_base(output, input, options);
    run(
        "all_gather_into_tensor", {}, {input}, {output},
        [](Gloo& gloo, Tensors& in, Tensors& out) {
          at::Tensor whole = out[0].view({-1});
          at::Tensor share = in[0].view({-1});
          return gloo._allgather_base(whole, share);
        },
        lowering(Prim::AllGather));
    return done({output});
  }

  WorkRef allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i)
      _allgather_base(outputs.at(i), inputs[i], options)->wait();
    return done(outputs);
  }

  WorkRef allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    if (all_suit_gloo(outputs, inputs))
      return idle_gloo()->allgather_coalesced(outputs, inputs, options);
    for (size_t i = 0; i < inputs.size(); ++i) {
      Tensors input{inputs[i]};
      Lists copies{c10::fmap(outputs, [&](const Tensors& ranks) { return ranks.at(i); })};
      allgather(copies, input, options)->wait();
    }
    return done(outputs.at(0));
  }

  WorkRef gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    if (all_suit_gloo(outputs, inputs)) return idle_gloo()->gather(outputs, inputs, options);
    const int64_t root = checked(options.rootRank);
    const Tensors targets = root == rank_ ? one_for_each_rank(outputs, only(inputs)) : Tensors();
    run("gather", {concat("root=", root)}, inputs, targets,
        [root](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists(out.empty() ? 0 : 1, out);
          return gloo.gather(lists, in, {root});
        });
    return done(targets);
  }

  WorkRef scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    if (all_suit_gloo(outputs, inputs)) return idle_gloo()->scatter(outputs, inputs, options);
    const int64_t root = checked(options.rootRank);
    const Tensors sources = root == rank_ ? one_for_each_rank(inputs, only(outputs)) : Tensors();
    run("scatter", {concat("root=", root)}, sources, outputs,
        [root](Gloo& gloo, Tensors& in, Tensors& out) {
          Lists lists(in.empty() ? 0 : 1, in);
          return gloo.scatter(out, lists, {root});
        });
    return done(outputs);
  }

  WorkRef reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    if (all_suit_gloo(outputs, inputs, options.reduceOp))
      return idle_gloo()->reduce_scatter(outputs, inputs, options);
    const Unseen unseen;
    at::Tensor whole = flattened(one_for_each_rank(inputs, only(outputs)));
    return _reduce_scatter_base(outputs[0], whole, options);
  }

  WorkRef _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    const Unseen unseen;
    require_share(input, output);
    if (all_suit_gloo(output, input, options.reduceOp) && differ_in_first_size_alone(output, input))
      return idle_gloo()->_reduce_scatter_base(output, input, options);
    const Reduction how(options.reduceOp, size_);
    run(
        "reduce_scatter", {how.setting()}, {how.before(input)}, {output},
        [op = how.kind()](Gloo& gloo, Tensors& in, Tensors& out) {
          at::Tensor whole = in[0].view({-1});
          at::Tensor share = out[0].view({-1});
          return gloo._reduce_scatter_base(share, whole, {op});
        },
        lowering(Prim::ReduceScatter, how.combiner()));
    how.after(output);
    return done({output});
  }

  WorkRef reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < inputs.size(); ++i)
      _reduce_scatter_base(outputs.at(i), inputs[i], options)->wait();
    return done(outputs);
  }

  WorkRef alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_splits,
                        Sizes& input_splits, const c10d::AllToAllOptions& options) override {
    require_same_dtype(output, input);
    if (all_suit_gloo(output, input))
      return idle_gloo()->alltoall_base(output, input, output_splits, input_splits, options);
    c10d::checkSplitSizes(input_splits, input, size_);
    c10d::checkSplitSizes(output_splits, output, size_);
    // Splits that are given may be even on this rank alone.
    const bool is_even =
        input_splits.empty() && output_splits.empty() && input.numel() == output.numel();
    run(
        "all_to_all",
        {concat("sent=(", join(input_splits, ", "), ')'),
         concat("received=(", join(output_splits, ", "), ')')},
        {input}, {output},
        [output_splits, input_splits](Gloo& gloo, Tensors& in, Tensors& out) {
          Sizes received = output_splits;
          Sizes sent = input_splits;
          return gloo.alltoall_base(out[0], in[0], received, sent);
        },
        is_even ? lowering(Prim::AllToAll) : CollectiveLowering());
    return done({output});
  }

  WorkRef alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    if (all_suit_gloo(outputs, inputs) && have_one_shape(outputs, inputs))
      return idle_gloo()->alltoall(outputs, inputs, options);
    const Unseen unseen;
    Sizes received = element_counts(outputs);
    Sizes sent = element_counts(inputs);
    at::Tensor input = flattened(inputs);
    at::Tensor output = at::empty_like(flattened(outputs));
    alltoall_base(output, input, received, sent, options)->wait();
    unflatten(output, outputs);
    return done(outputs);
  }

  WorkRef send(Tensors& tensors, int peer, int tag) override {
    return connection_->send(only(tensors), checked(peer), tag);
  }

  WorkRef recv(Tensors& tensors, int peer, int tag) override {
    return connection_->receive(only(tensors), checked(peer), tag);
  }

  WorkRef recvAnysource(Tensors& tensors, int tag) override {
    return connection_->receive_from_any(only(tensors), tag);
  }

 private:
  using Start = std::function<WorkRef(Gloo& gloo, Tensors& inputs, Tensors& outputs)>;

  c10::intrusive_ptr<Gloo> gloo() const { return connection_->gloo(); }
  c10::intrusive_ptr<Gloo> idle_gloo() const { return connection_->idle_gloo(); }

  void run(const char* name, std::vector<std::string> settings, Tensors inputs, Tensors outputs,
           Start start, CollectiveLowering lowering = {}, bool writes_input = false) const {
    communicate({concat("c10d::", name), connection_->id, std::move(settings), std::move(inputs),
                 std::move(outputs), writes_input,
                 [connection = connection_, start = std::move(start)](Tensors& in, Tensors& out) {
                   start(*connection->gloo(), in, out)->wait();
                 },
                 std::move(lowering)});
  }

  void in_place(const char* name, std::vector<std::string> settings, const at::Tensor& tensor,
                Start start, CollectiveLowering lowering) const {
    run(name, std::move(settings), {tensor}, {}, std::move(start), std::move(lowering), true);
  }

  CollectiveLowering lowering(Prim prim, std::optional<Prim> combiner = Prim::Add) const {
    if (!devices_ || !combiner) return {};
    return [this, prim, by = *combiner](const ir::Expr& x) {
      return ir::collective(prim, devices_, x, by);
    };
  }

  void close() {
    connection_->close();
    if (devices_) devices_->close("Its process group has been destroyed");
  }

  int checked(int64_t rank) const {
    TORCH_CHECK(0 <= rank && rank < size_, "There is no rank ", rank, " in a group of ", size_);
    return static_cast<int>(rank);
  }

  static void require_same_dtype(const at::Tensor& a, const at::Tensor& b) {
    TORCH_CHECK(a.scalar_type() == b.scalar_type(), "Expected tensors of one dtype, but got ",
                a.scalar_type(), " and ", b.scalar_type());
  }

  void require_share(const at::Tensor& whole, const at::Tensor& share) const {
    require_same_dtype(whole, share);
    TORCH_CHECK(whole.numel() == share.numel() * size_, "Expected ", size_, " times ",
                share.numel(), " elements, one share for each rank, but got ", whole.numel());
  }

  const Tensors& one_for_each_rank(const Lists& lists, const at::Tensor& like) const {
    TORCH_CHECK(lists.size() == 1 && std::ssize(lists[0]) == size_, "Expected a list of ", size_,
                " tensors, one for each rank");
    for (const at::Tensor& tensor : lists[0]) {
      require_same_dtype(tensor, like);
      TORCH_CHECK(tensor.sizes() == like.sizes(), "Expected tensors of one shape, but got ",
                  tensor.sizes(), " and ", like.sizes());
    }
    return lists[0];
  }

  std::shared_ptr<Connection> connection_;
  std::shared_ptr<pjrt::Group> devices_;
};

// DDP warns of a device without a timer. The phases of its step only record, so they have no times.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<Gloo>& gloo,
                                                     std::shared_ptr<pjrt::Group> devices) {
  return c10::make_intrusive<Group>(gloo, std::move(devices));
}

void register_ddp_timer() {
  c10d::TimerRegistry()->Register(kDeviceType,
                                  [](c10::Device) { return std::make_unique<NoTimer>(); });
}

}  // namespace tarry::aten
