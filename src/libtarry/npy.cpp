#include "libtarry/npy.h"

#include <array>
#include <charconv>
#include <cstring>
#include <fstream>

#include "cpu/support/indices.h"
#include "ir/text.h"

namespace tarry::npy {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxHeaderBytes = 1 << 16;
constexpr size_t kHeaderAlignment = 64;
// By dtype.
constexpr std::array<std::string_view, 10> kCodes{"b1", "u1", "i1", "i2", "i4",
                                                  "i8", "f2", "V2", "f4", "f8"};

void require(bool holds, const std::string& fault) {
  if (!holds) throw std::runtime_error(fault);
}

// The header is a Python dictionary. This gives it from the value of `key` on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(concat('\'', key, '\''));
  require(at != header.npos, concat("its header has no ", key));
  header.remove_prefix(at + key.size() + 2);
  return header.substr(std::min(header.find_first_not_of(": "), header.size()));
}

tarry_dtype dtype_in(std::string_view header) {
  const std::string_view value = value_of(header, "descr");
  for (size_t dtype = 0; dtype < kCodes.size(); ++dtype) {
    for (const char order : {'<', '|'}) {
      if (value.starts_with(concat('\'', order, kCodes[dtype], '\'')))
        return static_cast<tarry_dtype>(dtype);
    }
  }
  throw std::runtime_error(concat("no input has its dtype, ", value.substr(0, value.find(','))));
}

std::vector<int64_t> shape_in(std::string_view header) {
  std::string_view rest = value_of(header, "shape");
  std::vector<int64_t> shape;
  for (;;) {
    rest.remove_prefix(std::min(rest.find_first_not_of("(, "), rest.size()));
    if (rest.starts_with(')')) return shape;
    const auto [end, error] =
        std::from_chars(rest.data(), rest.data() + rest.size(), shape.emplace_back());
    require(error == std::errc() && shape.back() >= 0, "its shape is damaged");
    rest.remove_prefix(end - rest.data());
  }
}

Tensor from_column_major(const Tensor& x) {
  const Tensor result = Tensor::allocate(x.dtype(), x.shape());
  const size_t size = tarry_dtype_size(x.dtype());
  ir::Dims strides{1};
  for (const int64_t extent : x.shape()) strides.push_back(strides.back() * extent);
  auto* next = static_cast<char*>(result.data());
  cpu::for_each_index<1>(x.shape(), x.shape().size(), {&strides}, {0}, [&](const auto& position) {
    next = std::copy_n(static_cast<const char*>(x.data()) + position[0] * size, size, next);
  });
  return result;
}

Tensor read_array(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t file_bytes = std::filesystem::file_size(path, error);
  require(!error, error.message());
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), std::generic_category().message(errno));
  const auto take = [&](void* to, size_t bytes) {
    require(file.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes)).good(),
            "it is truncated");
  };
  std::string start(kMagic.size() + 2, ' ');
  file.read(start.data(), std::ssize(start));
  require(start.starts_with(kMagic), "it is not a .npy file");
  uint32_t header_bytes = 0;
  take(&header_bytes, start[kMagic.size()] == 1 ? 2 : 4);
  require(header_bytes <= kMaxHeaderBytes, "its header is too long");
  std::string header(header_bytes, ' ');
  take(header.data(), header.size());

  const tarry_dtype dtype = dtype_in(header);
  const std::vector<int64_t> shape = shape_in(header);
  auto bytes = static_cast<double>(tarry_dtype_size(dtype));
  for (const int64_t extent : shape) bytes *= static_cast<double>(extent);
  require(bytes <= static_cast<double>(file_bytes), "it is truncated");
  const Tensor x = Tensor::allocate(dtype, shape);
  take(x.data(), x.bytes());
  return x.size() > 0 && value_of(header, "fortran_order").starts_with("True")
             ? from_column_major(x)
             : x;
}

}  // namespace

Tensor read(const std::filesystem::path& path) {
  try {
    return read_array(path);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(concat(path.string(), " cannot be read: ", error.what()));
  }
}

void write(const std::filesystem::path& path, const Tensor& tensor) {
  const std::string_view code = kCodes.at(tensor.dtype());
  std::string header = concat("{'descr': '", code[1] == '1' || code[0] == 'V' ? '|' : '<', code,
                              "', 'fortran_order': False, 'shape': (", join(tensor.shape(), ", "),
                              tensor.shape().size() == 1 ? "," : "", "), }");
  // The magic, a version, the header's length and a last newline count too.
  while ((kMagic.size() + header.size() + 5) % kHeaderAlignment != 0) header += ' ';
  header += '\n';
  std::ofstream file(path, std::ios::binary);
  file << kMagic << '\1' << '\0' << static_cast<char>(header.size())
       << static_cast<char>(header.size() >> 8) << header;
  file.write(static_cast<const char*>(tensor.data()), static_cast<std::streamsize>(tensor.bytes()));
  file.close();
  require(file.good(),
          concat(path.string(), " cannot be written: ", std::generic_category().message(errno)));
}

}  // namespace tarry::npy
