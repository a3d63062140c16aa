// tarry-run: runs a compiled model on .npy files.
#include <getopt.h>

#include <array>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <optional>

#include "ir/text.h"
#include "libtarry/npy.h"

namespace tarry {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsage = R"(usage: tarry-run MODEL INPUT.npy... [-o FOLDER] [options]

Runs a model that `python -m tarry compile` has written. Load only a model that you trust.

  -o, --output FOLDER  write the outputs there, as 0.npy, 1.npy and so on
  -r, --repeat COUNT   time that many more runs
  -t, --threads COUNT  by default, one for each core
  -s, --seed SEED      for random ops; by default, a random one
  -d, --describe       list the model's inputs and outputs, and run nothing
  -h, --help
)";

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Options {
  std::vector<std::string> files;  // the model, and then its inputs
  std::optional<fs::path> folder;
  int repeat = 0;
  int threads = 0;
  std::optional<uint64_t> seed;
  bool describes = false;
  bool helps = false;
};

template <class T>
T number(std::string_view text, std::string_view option) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  text = text.substr(0, text.find_last_not_of(' ') + 1);
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || text.starts_with('-'))
    throw UsageError(
        concat(option, " takes a whole number that is not negative or huge, not '", text, '\''));
  return value;
}

Options parse(int count, char** words) {
  constexpr std::array<option, 7> kOptions{{{"output", required_argument, nullptr, 'o'},
                                            {"repeat", required_argument, nullptr, 'r'},
                                            {"threads", required_argument, nullptr, 't'},
                                            {"seed", required_argument, nullptr, 's'},
                                            {"describe", no_argument, nullptr, 'd'},
                                            {"help", no_argument, nullptr, 'h'}}};
  Options options;
  for (int letter = 0;
       (letter = getopt_long(count, words, "o:r:t:s:dh", kOptions.data(), nullptr)) != -1;) {
    switch (letter) {
      case 'o': options.folder = optarg; break;
      case 'r': options.repeat = number<int>(optarg, "--repeat"); break;
      case 't': options.threads = number<int>(optarg, "--threads"); break;
      case 's': options.seed = number<uint64_t>(optarg, "--seed"); break;
      case 'd': options.describes = true; break;
      case 'h': options.helps = true; break;
      default: throw UsageError("the options are wrong");
    }
  }
  options.files.assign(words + optind, words + count);
  if (options.files.empty() && !options.helps) throw UsageError("give a model");
  return options;
}

void describe(std::string_view kind, const std::vector<tarry_tensor_info>& all) {
  for (size_t i = 0; i < all.size(); ++i) {
    const tarry_tensor_info& x = all[i];
    std::vector<std::string> sizes;
    for (int d = 0; d < x.rank; ++d) {
      sizes.push_back(x.shape[d] >= 0 ? concat(x.shape[d])
                                      : concat(x.least[d], "..",
                                               x.most[d] == INT64_MAX ? "" : concat(x.most[d])));
    }
    std::puts(concat(kind, ' ', i, ": ", x.name, ' ', tarry_dtype_name(x.dtype), '[',
                     join(sizes, ", "), ']', x.is_written != 0 ? ", written" : "")
                  .c_str());
  }
}

template <class Work>
double milliseconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

// `getrusage` would count the memory of the program that started this one.
double peak_megabytes() {
  std::ifstream status("/proc/self/status");
  double kibibytes = 0;
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  status >> kibibytes;
  return kibibytes * 1024 / 1e6;
}

void write_outputs(const Options& options, const std::vector<Tensor>& outputs) {
  fs::create_directories(*options.folder);
  std::vector<fs::path> paths;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const fs::path& path = paths.emplace_back(*options.folder / concat(i, ".npy"));
    for (const std::string& file : options.files) {
      if (std::error_code missing; fs::equivalent(path, file, missing))
        throw std::runtime_error(concat("output ", i, " would overwrite ", file));
    }
  }
  for (size_t i = 0; i < outputs.size(); ++i) npy::write(paths[i], outputs[i]);
}

void run(const Options& options) {
  std::optional<Model> model;
  const double loading = milliseconds_of([&] { model.emplace(options.files[0], options.threads); });
  if (options.describes) {
    std::printf("target: %s\n", model->target().c_str());
    describe("input", model->inputs());
    return describe("output", model->outputs());
  }
  if (!options.folder && options.repeat == 0)
    throw UsageError("give -o and a folder, or --repeat and a count");
  std::vector<Tensor> inputs;
  for (size_t i = 1; i < options.files.size(); ++i) inputs.push_back(npy::read(options.files[i]));
  Instance instance(*model);
  if (options.seed) instance.seed(*options.seed);
  std::vector<Tensor> outputs;
  const double first = milliseconds_of([&] { outputs = instance.run(inputs); });
  if (options.folder) write_outputs(options, outputs);
  if (options.repeat == 0) return;

  std::vector<double> times;
  for (int i = 0; i < options.repeat; ++i)
    times.push_back(milliseconds_of([&] { instance.run(inputs, outputs); }));
  std::ranges::sort(times);
  std::printf("load: %.3f ms\nfirst run: %.3f ms\nmedian of %d more: %.3f ms\nleast: %.3f ms\n",
              loading, first, options.repeat, times[times.size() / 2], times[0]);
  std::printf("peak memory: %.1f MB\n", peak_megabytes());
}

}  // namespace
}  // namespace tarry

int main(int count, char** words) {
  try {
    const tarry::Options options = tarry::parse(count, words);
    options.helps ? static_cast<void>(std::fputs(tarry::kUsage, stdout)) : tarry::run(options);
    return 0;
  } catch (const tarry::UsageError& error) {
    std::fprintf(stderr, "tarry-run: %s\n\n%s", error.what(), tarry::kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tarry-run: %s\n", error.what());
    return 1;
  }
}
