// The real plugin, with the fault that FAULT names. For tests of errors only.
#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <span>
#include <sstream>
#include <string_view>

#include "pjrt_c_api.h"

namespace {

const PJRT_Api* real = nullptr;

bool has(std::string_view fault) { return fault == std::getenv("FAULT"); }

// A real error, from asking for a structure that is too small.
template <class Arguments>
PJRT_Error* fail(Arguments*) {
  PJRT_Client_Create_Args arguments{};
  return real->PJRT_Client_Create(&arguments);
}

PJRT_Error* fail_the_second_run(PJRT_LoadedExecutable_Execute_Args* arguments) {
  static int runs = 0;
  return ++runs == 2 ? fail(arguments) : real->PJRT_LoadedExecutable_Execute(arguments);
}

PJRT_Error* call_it_a_lack_of_memory(PJRT_Error_GetCode_Args* arguments) {
  arguments->code = PJRT_Error_Code_RESOURCE_EXHAUSTED;
  return nullptr;
}

PJRT_Error* print_and_drop_options(PJRT_Client_Create_Args* arguments) {
  std::ostringstream line;
  for (const PJRT_NamedValue& option :
       std::span(arguments->create_options, arguments->num_options)) {
    line << std::string_view(option.name, option.name_size) << '=';
    if (option.type == PJRT_NamedValue_kString)
      line << std::string_view(option.string_value, option.value_size);
    if (option.type == PJRT_NamedValue_kFloat) line << option.float_value;
    if (option.type == PJRT_NamedValue_kBool) line << option.bool_value;
    if (option.type == PJRT_NamedValue_kInt64List) line << option.int64_array_value[0];
    line << ' ';
  }
  std::cerr << line.str() + '\n';
  arguments->num_options = 0;
  return real->PJRT_Client_Create(arguments);
}

PJRT_Error* save_the_options(PJRT_Client_Compile_Args* arguments) {
  std::ofstream(std::getenv("OPTIONS_FILE"))
      << std::string_view(arguments->compile_options, arguments->compile_options_size);
  return real->PJRT_Client_Compile(arguments);
}

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  void* library = dlopen(std::getenv("REAL_PLUGIN"), RTLD_NOW);
  real = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  static PJRT_Api api = *real;
  if (has("old")) api.pjrt_api_version.minor_version = 3;
  if (has("client")) api.PJRT_Client_Create = fail;
  if (has("options")) api.PJRT_Client_Create = print_and_drop_options;
  if (has("compile")) api.PJRT_Client_Compile = fail;
  if (has("compile options")) api.PJRT_Client_Compile = save_the_options;
  if (has("memory")) api.PJRT_Error_GetCode = call_it_a_lack_of_memory;
  if (has("execute") || has("memory")) api.PJRT_LoadedExecutable_Execute = fail_the_second_run;
  if (has("serialise")) api.PJRT_Executable_Serialize = fail;
  if (has("deserialise")) api.PJRT_Executable_DeserializeAndLoad = fail;
  return &api;
}
