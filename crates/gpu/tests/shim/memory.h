// Device memory: plain, pooled, or mapped from another process.
#include <cstring>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

constexpr int DEVICE_COUNT = 2;
constexpr size_t MEMORY = 256 << 20;

struct Pool {
  int device;
  size_t used_bytes = 0, reserved_bytes = 0;
};

// What a CUipcMemHandle holds.
struct IpcHandle {
  int process, descriptor, device;
  size_t size;
  char padding[40];
};
static_assert(sizeof(IpcHandle) == 64);

struct Allocation {
  size_t size;
  int device;
  Pool *pool = nullptr;
  // The file behind memory from cuMemAlloc.
  int descriptor = -1;
  bool is_exported = false;
  // For a mapping of another process's memory: its handle, the device that opened it, and how often.
  IpcHandle handle = {};
  int importer = -1, open_count = 0;
};

std::map<char *, Allocation> allocations;
std::map<char *, size_t> pinned_ranges;
size_t reserved_bytes[DEVICE_COUNT];
bool has_peer_access[DEVICE_COUNT][DEVICE_COUNT];

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// Maps a file, or new memory if there is none. The allocation ends within 32 bytes of a page that faults.
char *map_allocation(const Allocation &allocation, int descriptor) {
  size_t page = getpagesize(), mapped = round_up(allocation.size, page);
  char *base = static_cast<char *>(mmap(nullptr, mapped + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  int flags = MAP_FIXED | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  if (base == MAP_FAILED || mmap(base, mapped, PROT_READ | PROT_WRITE, flags, descriptor, 0) == MAP_FAILED)
    abort();
  if (allocation.importer < 0)
    memset(base, 'A', mapped);
  char *address = base + mapped - round_up(allocation.size, 32);
  allocations[address] = allocation;
  return address;
}

// The address range stays reserved, so that a later use faults.
Allocation unmap_allocation(char *address) {
  Allocation allocation = allocations.extract(address).mapped();
  size_t page = getpagesize();
  char *base = address - uintptr_t(address) % page;
  if (mmap(base, round_up(allocation.size, page), PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != base)
    abort();
  return allocation;
}

// The allocation that holds all `size` bytes from `address`.
const Allocation *find_allocation(const void *address, size_t size) {
  char *start = const_cast<char *>(static_cast<const char *>(address));
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin())
    return nullptr;
  auto &[base, allocation] = *--after;
  return size_t(start - base) + size <= allocation.size ? &allocation : nullptr;
}

bool is_pinned(const void *address, size_t size) {
  char *start = const_cast<char *>(static_cast<const char *>(address));
  auto after = pinned_ranges.upper_bound(start);
  return after != pinned_ranges.begin() && (--after, size_t(start - after->first) + size <= after->second);
}

// Whether a kernel on `device` may use the allocation. Pools ignore cuCtxEnablePeerAccess.
bool is_accessible(const Allocation &allocation, int device) {
  if (allocation.importer >= 0)
    return allocation.importer == device;
  return allocation.device == device || (!allocation.pool && has_peer_access[device][allocation.device]);
}
