#include "cpu/donation.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace tarry::cpu {
namespace {

using runtime::BufferRef;

constexpr size_t kLarge = 1 << 20;
constexpr int64_t kMoreThanExists = int64_t{1} << 60;

void fill(const BufferRef& buffer, int value) {
  std::fill_n(buffer->data(), buffer->size(), static_cast<std::byte>(value));
}

BufferRef ones(size_t bytes) {
  BufferRef buffer = runtime::allocate(bytes);
  fill(buffer, 1);
  return buffer;
}

TEST(Donation, AFailedRunRestoresInputsInTheirOwnMemory) {
  for (const auto& [bytes, needed] :
       {std::pair{size_t{8}, int64_t{1}}, {kLarge, kMoreThanExists}}) {
    BufferRef input = ones(bytes);
    const std::byte* const memory = input->data();
    {
      DonationGuard guard;
      fill(guard.take(input, needed), 2);
      EXPECT_FALSE(input);
    }
    ASSERT_TRUE(input);
    EXPECT_EQ(input->data(), memory);
    EXPECT_EQ(std::count(memory, memory + bytes, std::byte{1}), bytes);
  }
}

TEST(Donation, ASuccessfulRunKeepsWhatItWrote) {
  BufferRef input = ones(8);
  BufferRef taken;
  {
    DonationGuard guard;
    taken = guard.take(input, 1);
    fill(taken, 2);
    guard.succeed();
  }
  EXPECT_FALSE(input);
  EXPECT_EQ(*taken->data(), std::byte{2});
}

TEST(Donation, NothingIsCopiedOnceHeadroomIsClaimed) {
  BufferRef large = ones(kLarge);
  BufferRef small = ones(8);
  {
    DonationGuard guard;
    const BufferRef first = guard.take(large, kLarge);
    const BufferRef second = guard.take(small, kMoreThanExists);
    EXPECT_EQ(first.use_count() + second.use_count(), 2);
    EXPECT_TRUE(runtime::HeadroomClaim::covers_this_thread());
  }
  EXPECT_FALSE(runtime::HeadroomClaim::covers_this_thread());
}

}  // namespace
}  // namespace tarry::cpu
