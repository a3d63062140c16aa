#include "aten/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

#include "aten/device/device.h"
#include "ir/philox.h"
#include "trace/tape/dry_run.h"

namespace tarry::aten {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::Device device) : c10::GeneratorImpl(device, c10::DispatchKeySet(kKey)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "The RNG state of the xla device has ",
                sizeof state_, " bytes, but this one has ", state.numel());
    std::memcpy(state_.data(), state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.data(), sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device());
    copy->state_ = state_;
    return copy;
  }

  std::array<uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

}  // namespace

const at::Generator& default_generator(int device) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < tracer().device_count(); ++i) all->emplace_back(new_generator(i)).seed();
    return all;
  }();
  return generators->at(device);
}

at::Generator new_generator(int device) { return at::make_generator<Generator>(device_at(device)); }

Draws reserve(const std::optional<at::Generator>& generator, int64_t count) {
  const bool is_given = generator && generator->defined();
  if (trace::DryRun* dry_run = trace::DryRun::current()) {
    if (is_given) throw trace::CaptureRefused("an op draws from a generator of its own");
    return {0, std::exchange(dry_run->draws, dry_run->draws + count)};
  }
  at::Generator source = is_given ? *generator : default_generator(index_of());
  TORCH_CHECK(source.device().type() == kDeviceType,
              "Expected a 'xla' device type for generator but found '", source.device().type(),
              "'");
  const std::scoped_lock lock(source.mutex());
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + count);
  const ir::philox::Start start = ir::philox::start_of(source.current_seed());
  return {start.key, static_cast<int64_t>(start.counter + offset)};
}

at::Generator host_generator(Draws draws) {
  return at::detail::createCPUGenerator(ir::philox::bits(draws.key, draws.counter));
}

}  // namespace tarry::aten
