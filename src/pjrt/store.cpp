#include "pjrt/store.h"

#include <algorithm>
#include <thread>

namespace tarry::pjrt {
namespace {

using abi::Error_Code;
using abi::Handle;

template <class Arguments>
Handle error_for(const Arguments& arguments, Error_Code code, const std::string& message) {
  return (*arguments.callback_error)(code, message.data(), message.size());
}

template <class Arguments>
Handle get(Arguments& arguments, std::chrono::milliseconds timeout, Error_Code if_absent) try {
  const std::string key(arguments.key, arguments.key_size);
  std::vector<std::string> found;
  const auto is_there = [&] {
    found = static_cast<Store*>(arguments.user_arg)->get({key});
    return !found.empty();
  };
  if (!poll(timeout, is_there)) return error_for(arguments, if_absent, "No rank has set " + key);
  arguments.value = new char[found[0].size()];
  arguments.value_size = found[0].copy(arguments.value, found[0].size());
  // NOLINTNEXTLINE(readability-non-const-parameter)
  arguments.value_deleter_callback = [](char* value) { delete[] value; };
  return nullptr;
} catch (const std::exception& error) {
  return error_for(arguments, Error_Code::UNAVAILABLE, error.what());
}

Handle put(abi::KeyValuePutCallback_Args* arguments) try {
  static_cast<Store*>(arguments->user_arg)
      ->set({arguments->key, arguments->key_size}, {arguments->value, arguments->value_size});
  return nullptr;
} catch (const std::exception& error) {
  return error_for(*arguments, Error_Code::UNAVAILABLE, error.what());
}

}  // namespace

void offer(Store& store, abi::Client_Create& arguments) {
  arguments.kv_get_user_arg = arguments.kv_try_get_user_arg = arguments.kv_put_user_arg = &store;
  arguments.kv_put_callback = put;
  arguments.kv_get_callback = [](abi::KeyValueGetCallback_Args* call) {
    return get(*call, std::chrono::milliseconds(call->timeout_in_ms),
               Error_Code::DEADLINE_EXCEEDED);
  };
  arguments.kv_try_get_callback = [](abi::KeyValueTryGetCallback_Args* call) {
    return get(*call, {}, Error_Code::NOT_FOUND);
  };
}

bool poll(std::chrono::milliseconds timeout, const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  constexpr Clock::duration kShortest = std::chrono::microseconds(20);
  constexpr Clock::duration kLongest = std::chrono::milliseconds(50);
  const Clock::time_point start = Clock::now();
  while (!is_done()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited >= timeout) return false;
    std::this_thread::sleep_for(std::clamp(waited / 16, kShortest, kLongest));
  }
  return true;
}

}  // namespace tarry::pjrt
