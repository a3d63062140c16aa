// A PJRT plugin as Python holds it. It is never destroyed: tensors and programs outlive Python's
// objects.
#pragma once

#include "pjrt/backend.h"

namespace tarry::python {

struct Plugin {
  Plugin(std::string path, runtime::DiskCache& disk, std::string build)
      : client(std::move(path)), backend(client, disk, std::move(build)) {}

  pjrt::Client client;
  pjrt::Backend backend;
};

}  // namespace tarry::python
