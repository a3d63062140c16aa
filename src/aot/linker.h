// Links LLVM's object files into one image that runs at the start of any page.
#pragma once

#include "compiled/manifest.h"

namespace tarry::aot {

class Linker {
 public:
  // Adds an ELF object, unless it has been added before. Returns where its functions start.
  const std::map<std::string, int64_t>& add(const std::string& object);

  std::vector<std::byte> image;
  // The places in the image that are to hold the addresses of other libraries' functions.
  std::vector<compiled::CodeSymbol> imports;

 private:
  int64_t append(std::string_view bytes, int64_t alignment);
  // The place that holds the function's address. A jump to that address follows it.
  int64_t import(const std::string& function, int machine);

  std::map<std::string, std::map<std::string, int64_t>> objects_;
};

}  // namespace tarry::aot
