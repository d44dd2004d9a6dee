// GPU memory and pinned memory. Both are host memory, which lives until the last kernel that uses it has run.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>

#include "driver.h"
#include "runtime.h"

namespace emulation {
namespace {

constexpr int kHost = -1;
constexpr size_t kScrambledBytes = 1 << 20;

// CUDA semantics, "Memory management": freed memory stays reserved for the process until the cache is emptied.
std::array<std::atomic<size_t>, 16> allocated, reserved, withheld;
std::mutex pinned_mutex;
auto& pinned_ends = *new std::map<const char*, const char*, std::greater<>>;

struct Allocation {
  std::shared_ptr<char> memory;
  size_t size;
  int device;
};

void release(void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  if (allocation->device != kHost) {
    allocated[allocation->device] -= allocation->size;
  } else if (!is_in_bad_fork()) {
    std::lock_guard lock(pinned_mutex);
    pinned_ends.erase(allocation->memory.get());
  }
}

c10::DataPtr allocate_on(int device, size_t size) {
  c10::Device place = device == kHost ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device);
  if (size == 0) return {nullptr, place};
  std::shared_ptr<char> memory(static_cast<char*>(aligned_alloc(512, (size + 511) / 512 * 512)), free);
  TORCH_CHECK(memory, "The host has no memory left for the emulated GPU.");
  memset(memory.get(), 0x7F, std::min(size, kScrambledBytes));  // So that a read that comes too early shows.
  return {memory.get(), new Allocation{memory, size, device}, release, place};
}

struct HostBacked : c10::Allocator {
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "copy_data is not emulated."); }
};

struct DeviceAllocator : HostBacked {
  c10::DataPtr allocate(size_t size) override {
    int device = current_device();
    set_device(device);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated[device] + size <= kGpuMemory - withheld[device],
                     "CUDA out of memory. Tried to allocate ", size, " bytes.");
    c10::DataPtr pointer = allocate_on(device, size);
    reserved[device] = std::max(reserved[device].load(), allocated[device] += size);
    return pointer;
  }
};

struct PinnedAllocator : HostBacked {
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK(!is_in_bad_fork(), "CUDA error: initialization error");
    c10::DataPtr pointer = allocate_on(kHost, size);
    const char* start = static_cast<const char*>(pointer.get());
    std::lock_guard lock(pinned_mutex);
    if (start) pinned_ends[start] = start + size;
    return pointer;
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(pinned_mutex);
  auto found = pinned_ends.lower_bound(static_cast<const char*>(address));
  return found != pinned_ends.end() && address < found->second;
}

size_t allocated_bytes(int device) { return allocated.at(device); }
size_t reserved_bytes(int device) { return reserved.at(device); }
void set_memory_fraction(double fraction, int device) { withheld.at(device) = kGpuMemory * (1 - fraction); }

// CUDACachingAllocator.cpp gives cached blocks to cudaFree, which waits for all work on the device.
void empty_cache() {
  for (int device = 0; device < device_count(); device++) {
    if (reserved[device] > allocated[device]) {
      synchronize_device(device);
      reserved[device] = allocated[device].load();
    }
  }
}

at::Tensor host_view(const at::Tensor& tensor) {
  PlainDispatch plain;
  at::TensorOptions options = at::TensorOptions().dtype(tensor.dtype());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  auto* allocation = tensor.storage().data_ptr().cast_context<Allocation>(release);
  auto keep = [memory = allocation ? allocation->memory : nullptr](void*) {};
  void* start = const_cast<void*>(tensor.const_data_ptr());
  at::Tensor view = at::from_blob(start, tensor.sizes(), tensor.strides(), keep, options);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

static c10::AllocatorRegisterer<c10::kCUDA> registered(device_allocator());

}  // namespace emulation
