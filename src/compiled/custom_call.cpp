#include "compiled/custom_call.h"

#include <cstdio>
#include <cstring>

#include "compiled/error.h"
#include "cpu/support/indices.h"

namespace tarry::compiled {
namespace {

using runtime::BufferRef;
using Arguments = std::span<const CustomOps::Argument>;
using Failure = std::optional<std::string>;

constexpr std::array<std::string_view, 2> kAssertions{"aten::_assert_async",
                                                      "aten::_functional_assert_async"};

bool is_zero(const TensorView& x) {
  uint64_t bits = 0;
  std::memcpy(&bits, x.data, size_of(x.type.dtype));
  const uint64_t sign = is_float(x.type.dtype) ? uint64_t{1} << (8 * size_of(x.type.dtype) - 1) : 0;
  return (bits & ~sign) == 0;
}

Failure assert_nonzero(Arguments arguments, std::span<const TensorView>) {
  const std::optional<TensorView>& x = arguments[0].tensor;
  if (!x || x->type.numel() != 1) return "it takes a tensor of one element";
  if (!is_zero(*x)) return {};
  const std::string text = arguments.size() > 1 ? arguments[1].declared.text.value_or("") : "";
  return text.empty() ? "an assertion does not hold" : text;
}

Failure print(Arguments arguments, std::span<const TensorView>) {
  const std::string line = arguments[0].declared.text.value_or("") + '\n';
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
  return {};
}

// A tensor of a call, as row-major memory: its own, or else a copy.
class RowMajor {
 public:
  RowMajor(const CustomCall::Tensor& tensor, std::byte* storage)
      : layout_(tensor.layout),
        type_{tensor.dtype, layout_.shape},
        first_(storage + layout_.offset * size_of(tensor.dtype)) {
    if (!ir::Strided{layout_.shape, layout_.strides}.is_contiguous())
      copy_ = runtime::allocate(type_.bytes());
  }

  TensorView view() const { return {type_, copy_ ? copy_->data() : first_}; }
  void load() const { transfer(true); }
  void store() const { transfer(false); }

 private:
  void transfer(bool loads) const {
    if (!copy_) return;
    const int size = size_of(type_.dtype);
    std::byte* next = copy_->data();
    cpu::for_each_index<1>(layout_.shape, layout_.shape.size(), {&layout_.strides}, {0},
                           [&](const std::array<int64_t, 1>& position) {
                             std::byte* const element = first_ + position[0] * size;
                             std::memcpy(loads ? next : element, loads ? element : next, size);
                             next += size;
                           });
  }

  const ir::Strided& layout_;
  ir::Type type_;
  std::byte* first_;
  BufferRef copy_;
};

// In the width of their dtype.
BufferRef numbers_of(const runtime::NamedArgument& argument) {
  BufferRef buffer = runtime::allocate(argument.type->bytes());
  const int size = size_of(argument.type->dtype);
  for (size_t i = 0; i < argument.numbers.size(); ++i)
    std::memcpy(buffer->data() + i * size, &argument.numbers[i], size);
  return buffer;
}

class BoundOp final : public runtime::HostOp {
 public:
  BoundOp(CustomCall call, const CustomOps& ops) : call_(std::move(call)), ops_(ops) {}

  const std::string& name() const override { return call_.op; }

  void call(std::span<std::byte* const> storages, const runtime::RuntimeScalar*,
            std::span<BufferRef> buffers) const override {
    std::vector<RowMajor> operands;
    for (size_t i = 0; i < call_.operands.size(); ++i)
      operands.emplace_back(call_.operands[i], storages[i]).load();
    std::vector<BufferRef> numbers;
    std::vector<CustomOps::Argument> arguments;
    for (const runtime::NamedArgument& declared : call_.arguments) {
      CustomOps::Argument& argument = arguments.emplace_back(CustomOps::Argument{declared});
      if (declared.operand >= 0) {
        argument.tensor = operands[declared.operand].view();
        argument.is_written = call_.operands[declared.operand].is_written;
      } else if (declared.type) {
        argument.tensor = {*declared.type, numbers.emplace_back(numbers_of(declared))->data()};
      }
    }
    std::vector<RowMajor> results;
    std::vector<TensorView> views;
    for (size_t i = 0; i < buffers.size(); ++i) {
      const CustomCall::Tensor& result = call_.results[i];
      buffers[i] = runtime::allocate(result.layout.span() * size_of(result.dtype));
      views.push_back(results.emplace_back(result, buffers[i]->data()).view());
    }

    if (const Failure failure = ops_.find(call_)(arguments, views)) {
      throw Error(std::ranges::count(kAssertions, call_.op) > 0 ? Error::Check : Error::CustomOp,
                  call_.op, " at ", call_.place, " failed: ", *failure);
    }
    for (const RowMajor& result : results) result.store();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (call_.operands[i].is_written) operands[i].store();
    }
  }

 private:
  CustomCall call_;
  const CustomOps& ops_;
};

}  // namespace

CustomOps::CustomOps() {
  for (const std::string_view op : kAssertions) add(std::string(op), assert_nonzero);
  add("aten::_print", print);
}

void CustomOps::add(const std::string& op, Function function) {
  const std::scoped_lock lock(mutex_);
  functions_[op] = std::move(function);
}

CustomOps::Function CustomOps::find(const CustomCall& call) const {
  const std::scoped_lock lock(mutex_);
  const auto found = functions_.find(call.op);
  if (found == functions_.end()) {
    throw Error(Error::CustomOp, "The model calls ", call.op, " at ", call.place,
                ", for which no function has been registered");
  }
  return found->second;
}

std::shared_ptr<const runtime::HostOp> CustomOps::bind(CustomCall call) const {
  return std::make_shared<BoundOp>(std::move(call), *this);
}

}  // namespace tarry::compiled
