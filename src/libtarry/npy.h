// NumPy's .npy files. As in a bundle, bfloat16 is two raw bytes an element.
#pragma once

#include <filesystem>

#include "libtarry/include/tarry/tarry.hpp"

namespace tarry::npy {

// Both throw std::runtime_error, naming the file.
Tensor read(const std::filesystem::path& path);
void write(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace tarry::npy
