#include "pjrt/plugin.h"

#include <dlfcn.h>
#include <pthread.h>

#include "ir/text.h"
#include "runtime/backend.h"

namespace tarry::pjrt {

using abi::Function;
using runtime::DeviceError;

Plugin::Plugin(std::string path) : path_(std::move(path)) {
  void* library = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    throw DeviceError(concat("The PJRT plugin ", path_, " cannot be loaded: ", dlerror()));
  const auto get_api = reinterpret_cast<const abi::Api* (*)()>(dlsym(library, "GetPjrtApi"));
  api_ = get_api != nullptr ? get_api() : nullptr;
  if (api_ == nullptr)
    throw DeviceError(concat(path_, " is not a PJRT plugin: it has no GetPjrtApi"));
  const abi::Api_Version& spoken = api_->pjrt_api_version;
  if (spoken.major_version != abi::kMajorVersion ||
      spoken.minor_version < abi::kOldestMinorVersion) {
    throw DeviceError(concat("The PJRT plugin ", path_, " is too ",
                             spoken.major_version > abi::kMajorVersion ? "new" : "old",
                             ": it has API version ", version(), ", and Tarry needs ",
                             abi::kMajorVersion, '.', abi::kOldestMinorVersion, " or a later ",
                             abi::kMajorVersion, ".x"));
  }
  for (Function needed : {Function::Error_Destroy,
                          Function::Error_Message,
                          Function::Error_GetCode,
                          Function::Plugin_Initialize,
                          Function::Event_Destroy,
                          Function::Event_Await,
                          Function::Event_OnReady,
                          Function::DeviceDescription_Id,
                          Function::Client_Create,
                          Function::Client_PlatformName,
                          Function::Client_PlatformVersion,
                          Function::Client_AddressableDevices,
                          Function::Client_Compile,
                          Function::Client_BufferFromHostBuffer,
                          Function::DeviceDescription_Kind,
                          Function::Device_GetDescription,
                          Function::Executable_Destroy,
                          Function::LoadedExecutable_Destroy,
                          Function::LoadedExecutable_GetExecutable,
                          Function::LoadedExecutable_Execute,
                          Function::Buffer_Destroy,
                          Function::Buffer_IsDeleted,
                          Function::Buffer_CopyToDevice,
                          Function::Buffer_ToHostBuffer}) {
    if (!has(needed))
      throw DeviceError(
          concat("The PJRT plugin ", path_, " lacks part of the API, in version ", version()));
  }
}

void Plugin::initialise() const {
  call(abi::Plugin_Initialize{});
  pthread_atfork(nullptr, nullptr, [] { forked_ = true; });
}

std::string Plugin::version() const {
  return concat(api_->pjrt_api_version.major_version, '.', api_->pjrt_api_version.minor_version);
}

void* Plugin::address(Function function) const {
  const auto index = static_cast<size_t>(function);
  if (sizeof(abi::Api) + (index + 1) * sizeof(void*) > api_->header.struct_size) return nullptr;
  return reinterpret_cast<void* const*>(api_ + 1)[index];
}

abi::Handle Plugin::invoke(Function function, void* arguments) const {
  return reinterpret_cast<abi::Handle (*)(void*)>(address(function))(arguments);
}

// Error_Destroy and Error_Message return nothing.
void Plugin::discard(abi::Handle error) const {
  Extended arguments(abi::Error_Destroy{.error = error});
  reinterpret_cast<void (*)(void*)>(address(Function::Error_Destroy))(&arguments);
}

DeviceError Plugin::take(abi::Handle error) const {
  Extended arguments(abi::Error_Message{.error = error});
  reinterpret_cast<void (*)(void*)>(address(Function::Error_Message))(&arguments);
  const std::string_view message(arguments.fields.message, arguments.fields.message_size);
  DeviceError taken(concat("The PJRT plugin ", path_, " failed: ", message));
  Extended code(abi::Error_GetCode{.error = error});
  if (const abi::Handle another = invoke(Function::Error_GetCode, &code)) discard(another);
  // A plugin may report a lack of memory under another code, so the message counts too.
  taken.is_out_of_memory = code.fields.code == abi::Error_Code::RESOURCE_EXHAUSTED ||
                           message.find("ut of memory") != std::string_view::npos;
  discard(error);
  return taken;
}

DeviceError Plugin::stuck() const {
  return DeviceError(concat("The PJRT plugin ", path_, " cannot be used any more, because its ",
                            "device is still waiting in a collective that timed out"));
}

void Plugin::check(abi::Handle error) const {
  if (error != nullptr) throw take(error);
}

void Plugin::await(abi::Handle event) const {
  if (event == nullptr) return;
  Extended arguments(abi::Event_Await{.event = event});
  const abi::Handle error = invoke(Function::Event_Await, &arguments);
  call_quietly(abi::Event_Destroy{.event = event});
  check(error);
}

void Plugin::when_ready(abi::Handle event, Then then) const {
  if (event == nullptr) return then(std::nullopt);
  struct Waiter {
    const Plugin& plugin;
    Then then;
  };
  const abi::OnReady callback = [](abi::Handle error, void* given) {
    const std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(given));
    waiter->then(error != nullptr ? std::optional(waiter->plugin.take(error)) : std::nullopt);
  };
  Extended arguments(abi::Event_OnReady{{}, event, callback, new Waiter{*this, std::move(then)}});
  if (const abi::Handle error = invoke(Function::Event_OnReady, &arguments))
    callback(error, arguments.fields.user_arg);
  call_quietly(abi::Event_Destroy{.event = event});
}

}  // namespace tarry::pjrt
