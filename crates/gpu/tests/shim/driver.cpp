// Stands in for libcuda, so that the whole crate runs without a GPU. It has two small devices, and loads the shared
// libraries that nvrtc.cpp compiles. What CUDA leaves undefined aborts or faults. These variables change it:
//
//   SHIM_DRIVER_VERSION, SHIM_CAPABILITY   what it reports
//   SHIM_POOLS=0, SHIM_PEER_ACCESS=0       it lacks memory pools, or access between devices
//   SHIM_IPC_EXPORT=0, SHIM_IPC_IMPORT=0   it refuses to make, or to open, IPC handles
//   SHIM_POOL_ALLOCATIONS                  how many allocations from pools succeed
//   SHIM_EVENT_QUERIES                     how often an event is queried before its work runs
#define SHIM_DRIVER
#include "cuda.h"

#include "blocks.h"
#include "memory.h"
#include "streams.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <mutex>
#include <string>

namespace {

enum Result {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  PEER_ACCESS_UNSUPPORTED = 217,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  PEER_ACCESS_ALREADY_ENABLED = 704,
  NOT_SUPPORTED = 801,
};

std::mutex driver_lock;
// A context is its device's ordinal plus one.
thread_local intptr_t current;
size_t host_copy_bytes;

// Starts a call that needs a current context, whose ordinal becomes `device`.
#define ENTER                                                                                                          \
  std::lock_guard guard(driver_lock);                                                                                  \
  [[maybe_unused]] int device = current - 1;                                                                           \
  if (!current)                                                                                                        \
    return INVALID_CONTEXT;

struct Function {
  Entry entry;
  // The size of each parameter, and then 0.
  const size_t *(*get_sizes)();
};

int read_variable(const char *name, int fallback) {
  const char *value = getenv(name);
  return value ? atoi(value) : fallback;
}

template <class T, class V> int give(T *to, V value) {
  *to = T(value);
  return SUCCESS;
}

void require(bool condition, const char *rule) {
  if (!condition) {
    fprintf(stderr, "undefined in CUDA: %s\n", rule);
    abort();
  }
}

std::string get_path(int process, int descriptor) {
  return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(descriptor);
}

int enqueue(Stream *stream, Operation operation) {
  if (stream->device != current - 1)
    return INVALID_HANDLE;
  stream->queue.push_back(std::move(operation));
  run_eager_operations();
  return SUCCESS;
}

int finish(Prefix work) {
  work.run();
  run_eager_operations();
  return SUCCESS;
}

int copy_with_host(void *to, const void *from, const void *on_device, size_t size, Stream *stream) {
  if (size && !find_allocation(on_device, size))
    return INVALID_VALUE;
  require(!size || is_pinned(on_device == to ? from : to, size), "an asynchronous copy relies on pageable memory");
  host_copy_bytes += size;
  return enqueue(stream, {{}, [=] { memcpy(to, from, size); }});
}

int copy_on_devices(void *to, const void *from, size_t size, Stream *stream) {
  if (size && !(find_allocation(to, size) && find_allocation(from, size)))
    return INVALID_VALUE;
  return enqueue(stream, {{}, [=] { memcpy(to, from, size); }});
}

void trim(Pool *pool, size_t kept_bytes) {
  size_t released = pool->reserved_bytes - std::min(pool->reserved_bytes, std::max(pool->used_bytes, kept_bytes));
  pool->reserved_bytes -= released;
  reserved_bytes[pool->device] -= released;
}

} // namespace

extern "C" {

// For the tests.
size_t shim_get_host_copy_bytes() {
  std::lock_guard guard(driver_lock);
  return host_copy_bytes;
}

size_t shim_get_mapping_count() {
  std::lock_guard guard(driver_lock);
  return std::count_if(allocations.begin(), allocations.end(), [](auto &entry) { return entry.second.importer >= 0; });
}

int cuInit() { return SUCCESS; }
int cuGetErrorString(int, const char **text) { return give(text, "the shim refused"); }
int cuDriverGetVersion(int *version) { return give(version, read_variable("SHIM_DRIVER_VERSION", 13000)); }
int cuDeviceGetCount(int *count) { return give(count, DEVICE_COUNT); }
int cuDeviceGet(int *device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char *name, int size) { return snprintf(name, size, "host shim") < 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, device + 1, 16), SUCCESS; }
int cuDeviceTotalMem_v2(size_t *bytes) { return give(bytes, MEMORY); }

int cuDeviceGetAttribute(int *value, int attribute) {
  enum { MULTIPROCESSOR_COUNT = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MEMORY_POOLS_SUPPORTED = 115 };
  int capability = read_variable("SHIM_CAPABILITY", 90);
  switch (attribute) {
  case CAPABILITY_MAJOR:
    return give(value, capability / 10);
  case CAPABILITY_MINOR:
    return give(value, capability % 10);
  case MEMORY_POOLS_SUPPORTED:
    return give(value, read_variable("SHIM_POOLS", 1));
  default:
    return give(value, attribute == MULTIPROCESSOR_COUNT);
  }
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return give(context, device + 1); }
int cuDevicePrimaryCtxRelease_v2() { return SUCCESS; }
int cuCtxGetCurrent(intptr_t *context) { return give(context, current); }
int cuCtxSetCurrent(intptr_t context) { return give(&current, context); }
int cuDeviceCanAccessPeer(int *can_access) { return give(can_access, read_variable("SHIM_PEER_ACCESS", 1)); }

int cuCtxEnablePeerAccess(intptr_t peer) {
  ENTER
  if (!read_variable("SHIM_PEER_ACCESS", 1))
    return PEER_ACCESS_UNSUPPORTED;
  return std::exchange(has_peer_access[device][peer - 1], true) ? PEER_ACCESS_ALREADY_ENABLED : SUCCESS;
}

int cuStreamCreate(Stream **stream) {
  ENTER
  return give(stream, streams.emplace_back(new Stream{device, {}}));
}

int cuStreamSynchronize(Stream *stream) {
  ENTER
  return finish(stream->get_end());
}

// The wait is for the work that the event stands for now, whatever happens to the event later.
int cuStreamWaitEvent(Stream *stream, Event *event) {
  ENTER
  return enqueue(stream, {event->work, {}, true});
}

int cuEventCreate(Event **event) {
  ENTER
  return give(event, new Event{device, {}});
}

int cuEventRecord(Event *event, Stream *stream) {
  ENTER
  return event->device == stream->device ? give(event, Event{event->device, stream->get_end()}) : INVALID_HANDLE;
}

int cuEventQuery(Event *event) {
  ENTER
  bool is_ready = event->work.is_done() || event->query_count++ >= read_variable("SHIM_EVENT_QUERIES", 3);
  return is_ready ? finish(event->work) : NOT_READY;
}

int cuEventSynchronize(Event *event) {
  ENTER
  return finish(event->work);
}

int cuEventDestroy_v2(Event *event) { return delete event, SUCCESS; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
  ENTER
  *total = MEMORY;
  return give(free, MEMORY - reserved_bytes[device]);
}

int cuMemAlloc_v2(char **address, size_t size) {
  ENTER
  if (!size || size > MEMORY - reserved_bytes[device])
    return size ? OUT_OF_MEMORY : INVALID_VALUE;
  int descriptor = memfd_create("device", MFD_CLOEXEC);
  if (ftruncate(descriptor, round_up(size, getpagesize())))
    abort();
  reserved_bytes[device] += size;
  return give(address, map_allocation({size, device, nullptr, descriptor}, descriptor));
}

int cuMemFree_v2(char *address) {
  ENTER
  Allocation allocation = unmap_allocation(address);
  require(!allocation.is_exported, "memory is freed that another process may have open");
  reserved_bytes[allocation.device] -= allocation.size;
  return close(allocation.descriptor) ? INVALID_VALUE : SUCCESS;
}

// The properties' fourth word is the device.
int cuMemPoolCreate(Pool **pool, const int *properties) { return give(pool, new Pool{properties[3]}); }
// Only the release threshold is set, to its maximum: memory stays in the pool until a trim.
int cuMemPoolSetAttribute(Pool *, int, uint64_t *value) { return *value == UINT64_MAX ? SUCCESS : NOT_SUPPORTED; }

int cuMemPoolTrimTo(Pool *pool, size_t kept_bytes) {
  ENTER
  return trim(pool, kept_bytes), SUCCESS;
}

int cuMemAllocFromPoolAsync(char **address, size_t size, Pool *pool, Stream *stream) {
  ENTER
  size_t growth = std::max(pool->used_bytes + size, pool->reserved_bytes) - pool->reserved_bytes;
  static int allocation_count;
  bool is_refused = ++allocation_count > read_variable("SHIM_POOL_ALLOCATIONS", INT32_MAX);
  if (is_refused || growth > MEMORY - reserved_bytes[pool->device])
    return OUT_OF_MEMORY;
  pool->used_bytes += size;
  pool->reserved_bytes += growth;
  reserved_bytes[pool->device] += growth;
  char *start = *address = map_allocation({size, pool->device, pool}, -1);
  // Whatever another stream writes before this point is lost.
  return enqueue(stream, {{}, [=] { memset(start, 'B', size); }});
}

int cuMemFreeAsync(char *address, Stream *stream) {
  ENTER
  auto action = [=] {
    Allocation allocation = unmap_allocation(address);
    allocation.pool->used_bytes -= allocation.size;
  };
  return enqueue(stream, {{}, action, true});
}

int cuIpcGetMemHandle(IpcHandle *handle, char *address) {
  ENTER
  auto found = allocations.find(address);
  if (!read_variable("SHIM_IPC_EXPORT", 1))
    return NOT_SUPPORTED;
  if (found == allocations.end() || found->second.descriptor < 0)
    return INVALID_VALUE;
  Allocation &allocation = found->second;
  allocation.is_exported = true;
  return give(handle, IpcHandle{getpid(), allocation.descriptor, allocation.device, allocation.size, {}});
}

int cuIpcOpenMemHandle_v2(char **address, IpcHandle handle) {
  ENTER
  if (!read_variable("SHIM_IPC_IMPORT", 1))
    return NOT_SUPPORTED;
  if (handle.process == getpid())
    return INVALID_CONTEXT;
  if (handle.device != device && !read_variable("SHIM_PEER_ACCESS", 1))
    return PEER_ACCESS_UNSUPPORTED;
  for (auto &[start, allocation] : allocations)
    if (allocation.importer == device && allocation.handle.process == handle.process &&
        allocation.handle.descriptor == handle.descriptor)
      return allocation.open_count++, give(address, start);
  int descriptor = open(get_path(handle.process, handle.descriptor).c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0)
    return INVALID_HANDLE;
  *address = map_allocation({handle.size, handle.device, nullptr, -1, false, handle, device, 1}, descriptor);
  return close(descriptor) ? INVALID_VALUE : SUCCESS;
}

int cuIpcCloseMemHandle(char *address) {
  ENTER
  if (--allocations.at(address).open_count == 0)
    unmap_allocation(address);
  return SUCCESS;
}

int cuMemHostAlloc(char **address, size_t size) {
  ENTER
  void *start = size <= MEMORY ? aligned_alloc(256, round_up(size, 256)) : nullptr;
  if (!start)
    return OUT_OF_MEMORY;
  *address = static_cast<char *>(memset(start, 'C', size));
  return give(&pinned_ranges[*address], size);
}

int cuMemFreeHost(char *address) {
  ENTER
  return free(address), pinned_ranges.erase(address) ? SUCCESS : INVALID_VALUE;
}

int cuMemsetD8Async(void *to, unsigned char byte, size_t size, Stream *stream) {
  ENTER
  return enqueue(stream, {{}, [=] { memset(to, byte, size); }});
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, Stream *stream) {
  ENTER
  return copy_with_host(to, from, to, size, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, Stream *stream) {
  ENTER
  return copy_with_host(to, from, from, size, stream);
}

int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t size, Stream *stream) {
  ENTER
  return copy_on_devices(to, from, size, stream);
}

int cuMemcpyPeerAsync(void *to, intptr_t, void *from, intptr_t, size_t size, Stream *stream) {
  ENTER
  return copy_on_devices(to, from, size, stream);
}

// An image is a length and a shared library. Its file stays open, since the loader knows libraries by their paths.
int cuModuleLoadData(void **module, const size_t *image) {
  int descriptor = memfd_create("kernel", MFD_CLOEXEC);
  if (write(descriptor, image + 1, *image) != ssize_t(*image))
    abort();
  *module = dlopen(get_path(getpid(), descriptor).c_str(), RTLD_NOW);
  return *module ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(Function **function, void *module, const char *name) {
  auto find = [&](const char *prefix) { return dlsym(module, (prefix + std::string(name)).c_str()); };
  if (!find("shim_entry_"))
    return NOT_FOUND;
  return give(function, new Function{Entry(find("shim_entry_")), decltype(Function::get_sizes)(find("shim_sizes_"))});
}

int cuLaunchKernel(Function *function, unsigned bx, unsigned by, unsigned bz, unsigned tx, unsigned ty, unsigned tz,
                   unsigned, Stream *stream, void **args) {
  ENTER
  if (tx * ty * tz == 0 || tx * ty * tz > 1024 || by > 65535 || bz > 65535)
    return INVALID_VALUE;
  std::vector<std::vector<void *>> values;
  for (const size_t *sizes = function->get_sizes(); size_t size = *sizes; sizes++) {
    std::vector<void *> &words = values.emplace_back(round_up(size, sizeof(void *)) / sizeof(void *));
    memcpy(words.data(), *args++, size);
    for (void *word : words)
      if (const Allocation *allocation = find_allocation(word, 1))
        require(is_accessible(*allocation, device), "a kernel is given memory that its device cannot access");
  }
  auto action = [=]() mutable {
    std::vector<void *> pointers;
    for (std::vector<void *> &words : values)
      pointers.push_back(words.data());
    run_kernel(function->entry, {bx, by, bz}, {tx, ty, tz}, pointers.data());
  };
  return enqueue(stream, {{}, action});
}
}
