// The part of the PJRT C API that we use, declared by us so that building needs no plugin.
// tests/python/pjrt/test_pjrt_abi.py checks every offset and number against OpenXLA's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tarry::pjrt::abi {

inline constexpr int kMajorVersion = 0;
// The oldest whose structures have all that we rely on.
inline constexpr int kOldestMinorVersion = 54;

using Handle = void*;

// The places of functions in the table.
enum class Function : uint8_t {
  Error_Destroy = 0,
  Error_Message = 1,
  Error_GetCode = 2,
  Plugin_Initialize = 3,
  Event_Destroy = 5,
  Event_Await = 8,
  Event_OnReady = 9,
  Client_Create = 10,
  Client_PlatformName = 12,
  Client_PlatformVersion = 14,
  Client_Devices = 15,
  Client_AddressableDevices = 16,
  Client_Compile = 20,
  Client_BufferFromHostBuffer = 22,
  DeviceDescription_Id = 23,
  DeviceDescription_ProcessIndex = 24,
  DeviceDescription_Attributes = 25,
  DeviceDescription_Kind = 26,
  Device_GetDescription = 29,
  Device_MemoryStats = 34,
  Executable_Destroy = 40,
  Executable_OptimizedProgram = 48,
  Executable_Serialize = 49,
  LoadedExecutable_Destroy = 50,
  LoadedExecutable_GetExecutable = 51,
  LoadedExecutable_Execute = 55,
  Executable_DeserializeAndLoad = 56,
  Buffer_Destroy = 58,
  Buffer_IsDeleted = 68,
  Buffer_CopyToDevice = 69,
  Buffer_ToHostBuffer = 70,
  TopologyDescription_Create = 82,
  Compile = 89,
  Executable_GetCompiledMemoryStats = 96,
  Buffer_CopyRawToHost = 100,
  Client_CreateUninitializedBuffer = 112,
};

enum class Buffer_Type : int {  // NOLINT(performance-enum-size)
  PRED = 1,
  S8 = 2,
  S16 = 3,
  S32 = 4,
  S64 = 5,
  U8 = 6,
  F16 = 10,
  F32 = 11,
  F64 = 12,
  BF16 = 13,
};

enum class Error_Code : int {  // NOLINT(performance-enum-size)
  OK = 0,
  DEADLINE_EXCEEDED = 4,
  NOT_FOUND = 5,
  RESOURCE_EXHAUSTED = 8,
  UNAVAILABLE = 14,
};

enum class HostBufferSemantics : int {  // NOLINT(performance-enum-size)
  kImmutableUntilTransferCompletes = 1,
};

enum class NamedValue_Type : int {  // NOLINT(performance-enum-size)
  kString = 0,
  kInt64 = 1,
  kInt64List = 2,
  kFloat = 3,
  kBool = 4,
};

// Every structure starts with this.
struct Header {
  size_t struct_size;
  void* extension_start;
};

struct Api_Version {
  Header header;
  int major_version;
  int minor_version;
};

// The functions follow it. Each takes a pointer to its arguments, and returns an error or null.
struct Api {
  Header header;
  Api_Version pjrt_api_version;
};

struct NamedValue {
  Header header;
  const char* name;
  size_t name_size;
  NamedValue_Type type;
  int64_t int64_value;  // or the bits of a float or a bool, or an address
  size_t value_size;
};

struct Program {
  Header header;
  char* code;
  size_t code_size;
  const char* format;
  size_t format_size;
};

struct ExecuteOptions {
  Header header;
  void* send_callbacks;
  void* recv_callbacks;
  size_t num_send_ops;
  size_t num_recv_ops;
  int launch_id;
  const int64_t* non_donatable_input_indices;
  size_t num_non_donatable_input_indices;
};

struct Error_Destroy {
  static constexpr Function kFunction = Function::Error_Destroy;
  Header header;
  Handle error;
};

struct Error_Message {
  static constexpr Function kFunction = Function::Error_Message;
  Header header;
  Handle error;
  const char* message;
  size_t message_size;
};

struct Error_GetCode {
  static constexpr Function kFunction = Function::Error_GetCode;
  Header header;
  Handle error;
  Error_Code code;
};

struct Plugin_Initialize {
  static constexpr Function kFunction = Function::Plugin_Initialize;
  Header header;
};

struct Event_Destroy {
  static constexpr Function kFunction = Function::Event_Destroy;
  Header header;
  Handle event;
};

struct Event_Await {
  static constexpr Function kFunction = Function::Event_Await;
  Header header;
  Handle event;
};

using OnReady = void (*)(Handle error, void* user_arg);

struct Event_OnReady {
  static constexpr Function kFunction = Function::Event_OnReady;
  Header header;
  Handle event;
  OnReady callback;
  void* user_arg;
};

// The plugin calls these three, and makes their errors.
using CallbackError = Handle (*)(Error_Code code, const char* message, size_t message_size);

struct KeyValueGetCallback_Args {
  Header header;
  const char* key;
  size_t key_size;
  int timeout_in_ms;
  CallbackError* callback_error;
  void* user_arg;
  char* value;
  size_t value_size;
  void (*value_deleter_callback)(char*);
};

struct KeyValueTryGetCallback_Args {
  Header header;
  const char* key;
  size_t key_size;
  CallbackError* callback_error;
  void* user_arg;
  char* value;
  size_t value_size;
  void (*value_deleter_callback)(char*);
};

struct KeyValuePutCallback_Args {
  Header header;
  const char* key;
  size_t key_size;
  const char* value;
  size_t value_size;
  CallbackError* callback_error;
  void* user_arg;
};

struct Client_Create {
  static constexpr Function kFunction = Function::Client_Create;
  Header header;
  const NamedValue* create_options;
  size_t num_options;
  Handle (*kv_get_callback)(KeyValueGetCallback_Args*);
  void* kv_get_user_arg;
  Handle (*kv_put_callback)(KeyValuePutCallback_Args*);
  void* kv_put_user_arg;
  Handle client;
  Handle (*kv_try_get_callback)(KeyValueTryGetCallback_Args*);
  void* kv_try_get_user_arg;
};

struct Client_Devices {
  static constexpr Function kFunction = Function::Client_Devices;
  Header header;
  Handle client;
  const Handle* devices;
  size_t num_devices;
};

struct Client_CreateUninitializedBuffer {
  static constexpr Function kFunction = Function::Client_CreateUninitializedBuffer;
  Header header;
  Handle client;
  const int64_t* shape_dims;
  size_t shape_num_dims;
  Buffer_Type shape_element_type;
  void* shape_layout;
  Handle device;
  Handle memory;
  Handle buffer;
};

struct Client_PlatformName {
  static constexpr Function kFunction = Function::Client_PlatformName;
  Header header;
  Handle client;
  const char* platform_name;
  size_t platform_name_size;
};

struct Client_PlatformVersion {
  static constexpr Function kFunction = Function::Client_PlatformVersion;
  Header header;
  Handle client;
  const char* platform_version;
  size_t platform_version_size;
};

struct Client_AddressableDevices {
  static constexpr Function kFunction = Function::Client_AddressableDevices;
  Header header;
  Handle client;
  const Handle* addressable_devices;
  size_t num_addressable_devices;
};

struct Client_Compile {
  static constexpr Function kFunction = Function::Client_Compile;
  Header header;
  Handle client;
  const Program* program;
  const char* compile_options;
  size_t compile_options_size;
  Handle executable;
};

struct Client_BufferFromHostBuffer {
  static constexpr Function kFunction = Function::Client_BufferFromHostBuffer;
  Header header;
  Handle client;
  const void* data;
  Buffer_Type type;
  const int64_t* dims;
  size_t num_dims;
  const int64_t* byte_strides;
  size_t num_byte_strides;
  HostBufferSemantics host_buffer_semantics;
  Handle device;
  Handle memory;
  void* device_layout;
  Handle done_with_host_buffer;
  Handle buffer;
};

struct DeviceDescription_Id {
  static constexpr Function kFunction = Function::DeviceDescription_Id;
  Header header;
  Handle device_description;
  int id;
};

struct DeviceDescription_ProcessIndex {
  static constexpr Function kFunction = Function::DeviceDescription_ProcessIndex;
  Header header;
  Handle device_description;
  int process_index;
};

struct DeviceDescription_Attributes {
  static constexpr Function kFunction = Function::DeviceDescription_Attributes;
  Header header;
  Handle device_description;
  size_t num_attributes;
  const NamedValue* attributes;
};

struct DeviceDescription_Kind {
  static constexpr Function kFunction = Function::DeviceDescription_Kind;
  Header header;
  Handle device_description;
  const char* device_kind;
  size_t device_kind_size;
};

struct Device_GetDescription {
  static constexpr Function kFunction = Function::Device_GetDescription;
  Header header;
  Handle device;
  Handle device_description;
};

struct Device_MemoryStats {
  static constexpr Function kFunction = Function::Device_MemoryStats;
  Header header;
  Handle device;
  int64_t bytes_in_use;
  int64_t peak_bytes_in_use;
  bool peak_bytes_in_use_is_set;
  int64_t num_allocs;
  bool num_allocs_is_set;
  int64_t largest_alloc_size;
  bool largest_alloc_size_is_set;
  int64_t bytes_limit;
  bool bytes_limit_is_set;
  int64_t bytes_reserved;
  bool bytes_reserved_is_set;
  int64_t peak_bytes_reserved;
  bool peak_bytes_reserved_is_set;
  int64_t bytes_reservable_limit;
  bool bytes_reservable_limit_is_set;
  int64_t largest_free_block_bytes;
  bool largest_free_block_bytes_is_set;
  int64_t pool_bytes;
  bool pool_bytes_is_set;
};

struct Executable_OptimizedProgram {
  static constexpr Function kFunction = Function::Executable_OptimizedProgram;
  Header header;
  Handle executable;
  Program* program;
};

struct Executable_Destroy {
  static constexpr Function kFunction = Function::Executable_Destroy;
  Header header;
  Handle executable;
};

struct Executable_Serialize {
  static constexpr Function kFunction = Function::Executable_Serialize;
  Header header;
  Handle executable;
  const char* serialized_bytes;
  size_t serialized_bytes_size;
  Handle serialized_executable;
  void (*serialized_executable_deleter)(Handle);
};

struct LoadedExecutable_Destroy {
  static constexpr Function kFunction = Function::LoadedExecutable_Destroy;
  Header header;
  Handle executable;
};

struct LoadedExecutable_GetExecutable {
  static constexpr Function kFunction = Function::LoadedExecutable_GetExecutable;
  Header header;
  Handle loaded_executable;
  Handle executable;
};

struct LoadedExecutable_Execute {
  static constexpr Function kFunction = Function::LoadedExecutable_Execute;
  Header header;
  Handle executable;
  ExecuteOptions* options;
  const Handle* const* argument_lists;
  size_t num_devices;
  size_t num_args;
  Handle* const* output_lists;
  Handle* device_complete_events;
  Handle execute_device;
};

struct Executable_DeserializeAndLoad {
  static constexpr Function kFunction = Function::Executable_DeserializeAndLoad;
  Header header;
  Handle client;
  const char* serialized_executable;
  size_t serialized_executable_size;
  Handle loaded_executable;
};

struct Buffer_Destroy {
  static constexpr Function kFunction = Function::Buffer_Destroy;
  Header header;
  Handle buffer;
};

struct Buffer_IsDeleted {
  static constexpr Function kFunction = Function::Buffer_IsDeleted;
  Header header;
  Handle buffer;
  bool is_deleted;
};

struct Buffer_CopyToDevice {
  static constexpr Function kFunction = Function::Buffer_CopyToDevice;
  Header header;
  Handle buffer;
  Handle dst_device;
  Handle dst_buffer;
};

struct Buffer_ToHostBuffer {
  static constexpr Function kFunction = Function::Buffer_ToHostBuffer;
  Header header;
  Handle src;
  void* host_layout;
  void* dst;
  size_t dst_size;
  Handle event;
};

struct Executable_GetCompiledMemoryStats {
  static constexpr Function kFunction = Function::Executable_GetCompiledMemoryStats;
  Header header;
  Handle executable;
  int64_t generated_code_size_in_bytes;
  int64_t argument_size_in_bytes;
  int64_t output_size_in_bytes;
  int64_t alias_size_in_bytes;
  int64_t temp_size_in_bytes;
};

struct Buffer_CopyRawToHost {
  static constexpr Function kFunction = Function::Buffer_CopyRawToHost;
  Header header;
  Handle buffer;
  void* dst;
  int64_t offset;
  int64_t transfer_size;
  Handle event;
};

struct TopologyDescription_Create {
  static constexpr Function kFunction = Function::TopologyDescription_Create;
  Header header;
  const char* topology_name;
  size_t topology_name_size;
  const NamedValue* create_options;
  size_t num_options;
  Handle topology;
};

struct Compile {
  static constexpr Function kFunction = Function::Compile;
  Header header;
  Handle topology;
  const Program* program;
  const char* compile_options;
  size_t compile_options_size;
  Handle client;
  Handle executable;
};

}  // namespace tarry::pjrt::abi
