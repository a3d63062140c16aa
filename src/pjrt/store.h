// Where the processes of a job leave messages for each other.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "pjrt/abi.h"

namespace tarry::pjrt {

// Any thread may use it. It throws if it cannot be reached.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  // Waits for no key, and gives nothing unless all of them are there.
  virtual std::vector<std::string> get(const std::vector<std::string>& keys) = 0;
};

// Makes it the key-value store of the client that these arguments create.
void offer(Store& store, abi::Client_Create& arguments);

// Asks at growing intervals, and gives false if the time runs out first.
bool poll(std::chrono::milliseconds timeout, const std::function<bool()>& is_done);

}  // namespace tarry::pjrt
