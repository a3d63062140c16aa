// The tracer with its execution thread, as many threads use it. `make sanitize` runs these under
// TSan.
#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "fake_signature.h"
#include "trace/tracer.h"

namespace tarry::trace {
namespace {

class Silent final : public Frontend, public Profiler, public runtime::Backend {
 public:
  Site current_site() override { return kNoSite; }
  std::vector<Site> current_stack() override { return {}; }
  Place place(Site) override { return {}; }
  Site site_of(const Place&) override { return kNoSite; }
  [[noreturn]] void raise(Refusal, const std::string& message) override {
    throw std::runtime_error(message);
  }
  void warn(Site, const std::string&) override {}
  void while_others_run(const std::function<void()>& wait) override { wait(); }
  void raise_if_interrupted() override {}
  std::function<void()> thread_settings() override {
    return [] {};
  }
  bool is_active() const override { return false; }
  void scope(const std::string&, const std::function<void()>& body) const override { body(); }
  std::shared_ptr<const runtime::Executable> compile(ir::Graph, const std::vector<bool>&,
                                                     std::span<const runtime::Word>) override {
    throw std::logic_error("these tests run op by op");
  }
  void clear_caches() override {}
};

class ExecutorTest : public testing::Test {
 protected:
  void SetUp() override {
    tracer_.with_lock([](const Tape&, Runner& runner) { runner.jit_mode = JitMode::Never; });
  }

  std::shared_ptr<LazyStorage> zero(int device = 0) {
    auto storage = std::make_shared<LazyStorage>(1, device);
    const std::byte value{0};
    tracer_.assign(*storage, runtime::copy_of(&value, 1));
    return storage;
  }

  void add(const std::shared_ptr<LazyStorage>& storage, Word n) {
    tracer_.record({add_, std::array{storage.get()}, std::array<Word, 2>{0, n}});
  }

  int read(const std::shared_ptr<LazyStorage>& storage) {
    return static_cast<int>(*tracer_.read(*storage, "read")->data());
  }

  Silent silent_;
  SignatureRef add_ = std::make_shared<AddByte>();
  Tracer tracer_{silent_, {silent_, silent_, 2, true}, silent_};
};

TEST_F(ExecutorTest, ThreadsShareTheDevices) {
  std::vector<std::jthread> threads;
  for (int t = 0; t < 8; ++t) {
    threads.emplace_back([this, t] {
      const auto storage = zero(t % 2);
      for (int i = 1; i <= 200; ++i) {
        add(storage, 1);
        if (i % 3 == 0) tracer_.flush();
        if (i % 7 == 0) {
          EXPECT_EQ(read(storage), i);
        }
      }
    });
  }
}

TEST_F(ExecutorTest, AValueThatWasReadIsNotOverwritten) {
  const auto storage = zero();
  const runtime::BufferRef before = tracer_.read(*storage, "read");
  add(storage, 3);
  EXPECT_EQ(read(storage), 3);
  EXPECT_EQ(*before->data(), std::byte{0});
}

TEST_F(ExecutorTest, AFailureIsRaisedOnceAndStopsWhatCameAfter) {
  const auto storage = zero();
  const auto steps = [&] {
    for (Word n : {2, -1, 10, 20}) {
      add(storage, n);
      tracer_.flush();
    }
    tracer_.wait();
  };
  EXPECT_THROW(steps(), std::invalid_argument);
  add(storage, 1);
  EXPECT_EQ(read(storage), 3);
}

}  // namespace
}  // namespace tarry::trace
