#include "jit.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>

namespace tarry::cpu {
namespace {

// compiler.py, which ends when its input does.
class CompilerProcess {
 public:
  static CompilerProcess& get() {
    static CompilerProcess process;
    return process;
  }

  CompilerProcess() {
    std::filesystem::create_directories(folder);
    std::array<int, 2> ends{};
    ensure(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0, "no socket pair");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO})
      posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
    std::string python = TARRY_PYTHON;
    std::string script = TARRY_COMPILER_SCRIPT;
    std::string linker = TARRY_LINKER;
    const std::array<char*, 4> arguments{python.data(), script.data(), linker.data(), nullptr};
    pid_t child = 0;
    ensure(posix_spawn(&child, python.c_str(), &actions, nullptr, arguments.data(), environ) == 0,
           "cannot start ", python);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    socket_ = ends[0];
  }
  ~CompilerProcess() { std::filesystem::remove_all(folder); }

  void write_line(const std::string& line) const { dprintf(socket_, "%s\n", line.c_str()); }
  std::string read_line() const {
    std::string line;
    for (char c = 0; c != '\n'; line += c) ensure(read(socket_, &c, 1) == 1, "compiler.py ended");
    return line;
  }

  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / concat("tarry-kernels-", getpid());

 private:
  int socket_;
};

}  // namespace

const std::vector<std::unique_ptr<TestJit>>& TestJit::all() {
  static const auto jits = [] {
    std::vector<std::unique_ptr<TestJit>> found;
    for (const NamedTarget& each : all_targets()) {
      if (each.runs_here()) found.push_back(std::make_unique<TestJit>(each, each.target()));
    }
    const Target own = host_target().target();
    const Target wide{.vector_bytes = 64, .vector_registers = 32, .is_x86 = true};
    if (own.is_x86 && own.vector_bytes < wide.vector_bytes)
      found.push_back(std::make_unique<TestJit>(host_target(), wide, true));
    return found;
  }();
  return jits;
}

// The "object" is the path of a shared library.
std::string TestJit::compile(const std::string& llvm_ir) {
  static int modules = 0;
  const CompilerProcess& process = CompilerProcess::get();
  const std::string path = process.folder / concat(modules++, ".ll");
  std::ofstream(path) << llvm_ir;
  process.write_line(
      join(std::array<std::string, 5>{path, concat(named_.triple()), concat(named_.cpu()),
                                      concat(named_.tuning), join(named_.features, " ")},
           "\t"));
  process.read_line();
  return path + ".so";
}

Module TestJit::load(const std::vector<std::string>& objects,
                     const std::vector<std::string>& names) {
  Module module{{}, {dlopen(objects.at(0).c_str(), RTLD_NOW), dlclose}};
  for (const std::string& name : names)
    module.functions.push_back(dlsym(module.code.get(), name.c_str()));
  return module;
}

}  // namespace tarry::cpu
