// Stands in for libnvrtc: compiles a kernel to a shared library, with the host's compiler and cuda.h. The image is the
// library's length as a size_t, the library, and a line with this NVRTC's version and the target architecture.
// A copy named as NVIDIA's files are, such as libnvrtc.so.12.4.127, has that version. Any other is 13.0.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <filesystem>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

namespace {

enum Result { SUCCESS = 0, INVALID_OPTION = 5, COMPILATION = 6 };

struct Program {
  std::string source, cubin, ptx, log;
};

// An anonymous file that a child process can open by its path.
struct MemoryFile {
  int descriptor = memfd_create("kernel", MFD_CLOEXEC);
  std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor);

  explicit MemoryFile(const std::string &bytes = "") {
    if (write(descriptor, bytes.data(), bytes.size()) != ssize_t(bytes.size()))
      abort();
  }
  ~MemoryFile() { close(descriptor); }

  std::string read_all() const {
    std::string bytes(lseek(descriptor, 0, SEEK_END), 0);
    if (pread(descriptor, bytes.data(), bytes.size(), 0) != ssize_t(bytes.size()))
      abort();
    return bytes;
  }
};

// 124 for version 12.4.
const int VERSION = [] {
  Dl_info library;
  int major = 13, minor = 0;
  dladdr(&VERSION, &library);
  sscanf(std::filesystem::canonical(library.dli_fname).filename().c_str(), "libnvrtc.so.%d.%d", &major, &minor);
  return 10 * major + minor;
}();

const std::vector<int> ARCHITECTURES = VERSION >= 130   ? std::vector{75, 80, 90, 100, 103, 120}
                                       : VERSION >= 128 ? std::vector{70, 75, 80, 90, 100, 120}
                                                        : std::vector{70, 75, 80, 90};

} // namespace

extern "C" {

int nvrtcVersion(int *major, int *minor) { return *major = VERSION / 10, *minor = VERSION % 10, SUCCESS; }
// Before 11.2 the function does not exist, which a caller must treat like a failure.
int nvrtcGetNumSupportedArchs(int *count) { return *count = ARCHITECTURES.size(), VERSION < 112; }
int nvrtcGetSupportedArchs(int *to) { return std::copy(ARCHITECTURES.begin(), ARCHITECTURES.end(), to), SUCCESS; }
int nvrtcCreateProgram(Program **program, const char *source) {
  return *program = new Program{source, "", "", ""}, SUCCESS;
}
int nvrtcDestroyProgram(Program **program) { return delete *program, SUCCESS; }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return *size = program->cubin.size(), SUCCESS; }
int nvrtcGetCUBIN(Program *program, char *to) { return program->cubin.copy(to, std::string::npos), SUCCESS; }
int nvrtcGetPTXSize(Program *program, size_t *size) { return *size = program->ptx.size(), SUCCESS; }
int nvrtcGetPTX(Program *program, char *to) { return program->ptx.copy(to, std::string::npos), SUCCESS; }
int nvrtcGetProgramLogSize(Program *program, size_t *size) { return *size = program->log.size() + 1, SUCCESS; }
int nvrtcGetProgramLog(Program *program, char *to) { return strcpy(to, program->log.c_str()), SUCCESS; }

int nvrtcCompileProgram(Program *program, int option_count, const char *const *options) {
  char kind[8] = "";
  int architecture = 0;
  for (int i = 0; i < option_count; i++)
    sscanf(options[i], "--gpu-architecture=%7[a-z]_%d", kind, &architecture);
  if (!std::count(ARCHITECTURES.begin(), ARCHITECTURES.end(), architecture))
    return INVALID_OPTION;
  const std::string &source = program->source;
  std::string unit = source;
  for (size_t at = 0; (at = source.find("__global__", at)) != source.npos;) {
    at = source.find_first_not_of(" \n", source.find("void", at) + 4);
    unit += "\nSHIM_ENTRY(" + source.substr(at, source.find('(', at) - at) + ")";
  }
  MemoryFile input(unit), library, log;
  // SHIM_COMPILE is the compiler with its options and cuda.h.
  std::string command = SHIM_COMPILE " -x c++ " + input.path + " -o " + library.path + " 2>" + log.path;
  int status = system(command.c_str());
  program->log = log.read_all();
  std::string bytes = library.read_all();
  size_t size = bytes.size();
  char trailer[64];
  snprintf(trailer, sizeof trailer, "\n%d.%d %s_%d", VERSION / 10, VERSION % 10, kind, architecture);
  std::string image = std::string(reinterpret_cast<char *>(&size), sizeof size) + bytes + trailer;
  program->ptx = image + '\0';
  program->cubin = strcmp(kind, "sm") ? "" : image;
  return status ? COMPILATION : SUCCESS;
}
}
