// The real plugin, with the fault that FAULT names. For tests of errors only.
#include <dlfcn.h>

#include <cstdlib>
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

}  // namespace

extern "C" const PJRT_Api* GetPjrtApi() {
  void* library = dlopen(std::getenv("REAL_PLUGIN"), RTLD_NOW);
  real = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  static PJRT_Api api = *real;
  if (has("old")) api.pjrt_api_version.minor_version = 3;
  if (has("client")) api.PJRT_Client_Create = fail;
  if (has("compile")) api.PJRT_Client_Compile = fail;
  if (has("execute")) api.PJRT_LoadedExecutable_Execute = fail_the_second_run;
  if (has("serialise")) api.PJRT_Executable_Serialize = fail;
  if (has("deserialise")) api.PJRT_Executable_DeserializeAndLoad = fail;
  return &api;
}
