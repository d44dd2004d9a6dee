#include "runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <thread>

#include "driver.h"

namespace emulation {
namespace {

constexpr int kMostDevices = 16;
// CUDAStream.cpp: torch has 32 streams for each device and priority, and hands them out in turn.
constexpr int kPoolSize = 32, kPriorities = 4;

struct Device {
  std::atomic<bool> has_context = false;
  std::array<Stream, 1 + kPoolSize * kPriorities> streams;
  std::array<std::atomic<int>, kPriorities> handed_out{};
  at::Generator generator = at::detail::createCPUGenerator();
};

// CUDA programming guide, "Device Selection": the current device belongs to a thread, and is 0 at first.
thread_local int this_threads_device = 0;
thread_local std::array<c10::StreamId, kMostDevices> this_threads_streams{};
std::atomic<const std::string*> failure = nullptr;
bool forked = false;

Device& device_at(int index) {
  static Device* devices = new Device[device_count()];  // Never freed: the streams' threads outlive main().
  TORCH_CHECK(index >= 0 && index < device_count(), "CUDA error: invalid device ordinal");
  return devices[index];
}

c10::Stream handle_of(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

int index_of(c10::Device device) { return device.has_index() ? device.index() : this_threads_device; }

}  // namespace

int device_count() {
  static const int count = [] {
    // torch's notes on multiprocessing, "Poison fork": a child cannot use CUDA once its parent has initialised it.
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    int found = 0;
    cuDeviceGetCount(&found);
    return std::min(found, kMostDevices);
  }();
  return count;
}

std::string uuid_of(int device) {
  std::string bytes(16, '\0');
  TORCH_CHECK(!cuDeviceGetUuid(reinterpret_cast<unsigned char*>(bytes.data()), device), "invalid device ordinal");
  return bytes;
}

int current_device() { return this_threads_device; }

// CUDA programming guide, "Initialization": from CUDA 12 on, cudaSetDevice makes the device's context.
void set_device(int device) {
  device_at(device).has_context = true;
  this_threads_device = device;
}

bool has_context(int device) { return device_at(device).has_context; }
at::Generator& generator_of(int device) { return device_at(device).generator; }
bool is_in_bad_fork() { return forked; }

void synchronize_device(int device) {
  device_at(device).has_context = true;
  std::vector<Event> ends;
  for (Stream& stream : device_at(device).streams) ends.push_back(stream.record());
  for (const Event& end : ends) end.synchronize();
}

void fail_for_good(const std::string& cause) {
  const std::string* none = nullptr;
  failure.compare_exchange_strong(none, new std::string(cause));
}

bool has_failed() { return failure != nullptr; }

void raise_if_failed() {
  constexpr int kCudaErrorAssert = 710;
  if (const std::string* cause = failure) {
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kCudaErrorAssert,
                                "CUDA error: device-side assert triggered\nThe emulated kernel said: " + *cause);
  }
}

bool Event::has_happened() const {
  if (!stream) return true;
  std::lock_guard lock(stream->mutex_);
  return stream->finished_ >= position;
}

void Event::synchronize() const {
  if (stream) {
    std::unique_lock lock(stream->mutex_);
    stream->changed_.wait(lock, [&] { return stream->finished_ >= position; });
  }
  raise_if_failed();
}

Stream& Stream::of(c10::Stream handle) {
  TORCH_CHECK(!forked, "CUDA error: initialization error");
  Device& device = device_at(handle.device_index());
  device.has_context = true;
  return device.streams.at(handle.id());
}

Stream& Stream::current(int device) { return of(handle_of(device, this_threads_streams.at(device))); }

c10::Stream Stream::from_pool(int device, int priority) {
  int pool = std::clamp(-priority, 0, kPriorities - 1);
  device_at(device).has_context = true;
  return handle_of(device, 1 + pool * kPoolSize + device_at(device).handed_out[pool]++ % kPoolSize);
}

void Stream::launch(Kernel kernel) {
  raise_if_failed();
  std::scoped_lock locks(launching_, mutex_);
  if (launched_++ == 0) std::thread([this] { work(); }).detach();
  queue_.push_back(std::move(kernel));
  changed_.notify_all();
}

bool Stream::run_if_idle(const Kernel& kernel) {
  std::lock_guard lock(launching_);
  bool idle = record().has_happened();
  raise_if_failed();
  if (idle) {
    PlainDispatch plain;
    kernel();
  }
  return idle;
}

void Stream::run_and_wait(const Kernel& kernel) {
  if (run_if_idle(kernel)) return;
  std::exception_ptr raised;
  launch([&] {
    try {
      kernel();
    } catch (...) {
      raised = std::current_exception();
    }
  });
  record().synchronize();
  if (raised) std::rethrow_exception(raised);
}

Event Stream::record() {
  std::lock_guard lock(mutex_);
  return {this, launched_};
}

void Stream::wait_for(Event event) {
  if (event.stream != this && !event.has_happened()) launch([event] { event.synchronize(); });
}

void Stream::work() {
  PlainDispatch plain;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !queue_.empty(); });
    Kernel kernel = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    try {
      if (!has_failed()) kernel();
    } catch (const c10::Error& error) {
      fail_for_good(error.what_without_backtrace());
    } catch (const std::exception& error) {
      fail_for_good(error.what());
    }
    kernel = nullptr;
    lock.lock();
    finished_++;
    changed_.notify_all();
  }
}

namespace {

// How torch's own code, such as autograd and DDP, reaches devices, streams and events. It follows CUDAGuardImpl.h.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::Device getDevice() const override { return c10::Device(c10::kCUDA, this_threads_device); }

  void setDevice(c10::Device device) const override {
    if (index_of(device) != this_threads_device) set_device(device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  // CUDAFunctions.cpp, MaybeSetDevice: going back to a device makes no context on it.
  void uncheckedSetDevice(c10::Device device) const noexcept override { this_threads_device = index_of(device); }

  c10::Stream getStream(c10::Device device) const override {
    return handle_of(index_of(device), this_threads_streams.at(index_of(device)));
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return handle_of(index_of(device), 0); }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return Stream::from_pool(index_of(device), priority);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return getNewStream(device, high_priority ? 1 - kPriorities : 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = getStream(stream.device());
    this_threads_streams.at(stream.device_index()) = stream.id();
    return before;
  }

  bool queryStream(const c10::Stream& stream) const override { return query(Stream::of(stream).record()); }
  void synchronizeStream(const c10::Stream& stream) const override { Stream::of(stream).record().synchronize(); }
  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(device); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    raise_if_failed();
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = Stream::of(stream).record();
  }

  void block(void* event, const c10::Stream& stream) const override { Stream::of(stream).wait_for(at(event)); }
  bool queryEvent(void* event) const override { return query(at(event)); }
  void synchronizeEvent(void* event) const override { at(event).synchronize(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  static Event at(void* event) { return event ? *static_cast<Event*>(event) : Event{}; }

  static bool query(Event event) {
    bool happened = event.has_happened();
    raise_if_failed();
    return happened;
  }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasCUDA() const override { return device_count() > 0; }
  int getNumGPUs() const override { return device_count(); }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex current_device() const override { return this_threads_device; }
  c10::DeviceIndex getCurrentDevice() const override { return this_threads_device; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context(device); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace
}  // namespace emulation

namespace at {
using EmulatedHooks = emulation::Hooks;
C10_REGISTER_TYPED_CLASS(CUDAHooksRegistry, "CUDAHooks", EmulatedHooks)
}  // namespace at
