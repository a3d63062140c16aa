// The tracer as many threads use it, with and without an execution thread. `make sanitize` runs
// these under TSan.
#include <gtest/gtest.h>

#include <array>
#include <latch>
#include <thread>

#include "fake_signature.h"
#include "trace/tracer.h"

namespace tarry::trace {
namespace {

// It goes through the cache as a program does, and then leaves the work to the ops.
class Refusing final : public runtime::Executable {
 public:
  std::vector<runtime::BufferRef> run(const runtime::Arguments&) const override {
    throw runtime::CheckFailed();
  }
  runtime::MemoryUse memory() const override { return {}; }
};

class Silent final : public Frontend, public Profiler, public runtime::Backend {
 public:
  Site current_site() override { return kNoSite; }
  std::vector<Site> current_stack() override { return {}; }
  Place place(Site) override { return {}; }
  Site site_of(const Place&) override { return kNoSite; }
  [[noreturn]] void raise(Refusal, const std::string& message) override {
    throw std::runtime_error(message);
  }
  [[noreturn]] void rethrow(const std::exception_ptr& error) override {
    std::rethrow_exception(error);
  }
  void warn(Site, const std::string&) override {}
  void while_others_run(const std::function<void()>& wait) override { wait(); }
  void raise_if_interrupted() override {}
  void without_interruptions(const std::function<void()>& work) override { work(); }
  std::function<void()> thread_settings() override {
    return [] {};
  }
  bool is_active() const override { return false; }
  void scope(const std::string&, const std::function<void()>& body) const override { body(); }
  std::shared_ptr<const runtime::Executable> compile(
      ir::Graph, const std::vector<bool>&, std::span<const runtime::RuntimeScalar>) override {
    ++compiles;
    return std::make_shared<Refusing>();
  }
  void clear_caches() override {}

  int compiles = 0;
};

class ExecutorTest : public testing::TestWithParam<bool> {
 protected:
  std::shared_ptr<LazyStorage> zero(int device = 0) {
    auto storage = std::make_shared<LazyStorage>(1, device);
    const std::byte value{0};
    tracer_.assign(*storage, runtime::copy_of(&value, 1));
    return storage;
  }

  void add(const std::shared_ptr<LazyStorage>& storage, RuntimeScalar n) {
    tracer_.record({add_, std::array{storage.get()}, std::array<RuntimeScalar, 2>{0, n}});
  }

  std::shared_ptr<LazyStorage> copy(const std::shared_ptr<LazyStorage>& from) {
    auto to = std::make_shared<LazyStorage>(1);
    tracer_.record({copy_, std::array{from.get(), to.get()}, std::array<RuntimeScalar, 1>{0}});
    return to;
  }

  int read(const std::shared_ptr<LazyStorage>& storage) {
    return static_cast<int>(*tracer_.read(*storage, "read")->data());
  }

  Silent silent_;
  SignatureRef add_ = std::make_shared<AddByte>();
  SignatureRef copy_ = std::make_shared<CopyByte>();
  Tracer tracer_{silent_, {silent_, silent_, 2, GetParam()}, silent_};
};

INSTANTIATE_TEST_SUITE_P(ExecutorIsAsynchronous, ExecutorTest, testing::Bool());

TEST_P(ExecutorTest, ThreadsShareTheDevices) {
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

TEST_P(ExecutorTest, AValueThatWasReadIsNotOverwritten) {
  const auto storage = zero();
  const runtime::BufferRef before = tracer_.read(*storage, "read");
  add(storage, 3);
  EXPECT_EQ(read(storage), 3);
  EXPECT_EQ(*before->data(), std::byte{0});
}

TEST_P(ExecutorTest, AFailureIsRaisedOnceAndStopsOnlyItsOwnStep) {
  const auto storage = zero();
  int errors = 0;
  for (RuntimeScalar n : {2, -1, 10, -1, 20, 0, 0, 0, 0, 0}) {
    try {
      add(storage, n);
      add(storage, 5);
      tracer_.flush();
    } catch (const std::invalid_argument&) {
      ++errors;
    }
  }
  EXPECT_EQ(read(storage), 72);
  EXPECT_EQ(errors, 2);
}

TEST_P(ExecutorTest, ThreadsThatRepeatAGraphShareOneProgram) {
  const auto weight = zero();
  add(weight, 7);
  tracer_.flush();
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 100; ++i) {
        const auto result = copy(weight);
        add(result, i);
        EXPECT_EQ(read(result), 7 + i);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(silent_.compiles, 1);
}

TEST_P(ExecutorTest, OneThreadsFailuresSpareTheOthers) {
  const auto weight = zero();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([&, t] {
      for (int i = 0; i < 100; ++i) {
        const auto result = copy(weight);
        add(result, t == 0 ? -1 : i);
        if (t == 0) {
          EXPECT_THROW(read(result), std::invalid_argument);
        } else {
          EXPECT_EQ(read(result), i);
        }
      }
    });
  }
}

TEST_P(ExecutorTest, ThreadsTakeTurnsAtOneStorage) {
  const auto total = zero();
  std::mutex turn;
  int expected = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 60; ++i) {
        std::unique_lock lock(turn);
        add(total, 1);
        const int then = ++expected;
        const auto snapshot = copy(total);
        lock.unlock();
        if (i % 3 == 0) {
          EXPECT_EQ(read(snapshot), then);
        }
      }
    });
  }
  threads.clear();
  EXPECT_EQ(read(total), 240);
}

TEST_P(ExecutorTest, APendingReadKeepsItsValueWhenAnotherThreadWrites) {
  const auto weight = zero();
  const auto before = copy(weight);
  std::jthread([&] {
    add(weight, 5);
    EXPECT_EQ(read(weight), 5);
  }).join();
  const auto after = copy(weight);
  EXPECT_EQ(read(before), 0);
  EXPECT_EQ(read(after), 5);
}

TEST_P(ExecutorTest, AFailureReachesItsThreadAndTheUserOfItsResult) {
  const auto mine = zero();
  std::shared_ptr<LazyStorage> lost;
  std::latch recorded(1);
  std::latch used(1);
  const std::jthread other([&] {
    const auto storage = zero();
    add(storage, -1);
    lost = copy(storage);
    recorded.count_down();
    used.wait();
    EXPECT_THROW(tracer_.flush(), std::invalid_argument);
  });
  recorded.wait();
  add(mine, 1);
  EXPECT_THROW(read(copy(lost)), std::invalid_argument);
  EXPECT_EQ(read(mine), 1);
  used.count_down();
}

}  // namespace
}  // namespace tarry::trace
