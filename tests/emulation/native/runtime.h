// Stands in for the CUDA runtime: devices, contexts, streams, events, memory and the sticky error.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace emulation {

using Kernel = std::function<void()>;

int device_count();
std::string uuid_of(int device);
int current_device();
void set_device(int device);
bool has_context(int device);
void synchronize_device(int device);
at::Generator& generator_of(int device);
bool is_in_bad_fork();

// CUDA runtime API, cudaErrorAssert: once a kernel has failed, every later call of the process fails too.
void fail_for_good(const std::string& cause);
bool has_failed();
void raise_if_failed();

class Stream;

// The point in a stream up to which work had been launched when the event was recorded.
struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;

  bool has_happened() const;
  void synchronize() const;
};

// CUDA programming guide, "Streams": kernels of one stream run in order, and a launch returns without waiting.
// torch makes its streams with cudaStreamNonBlocking (CUDAStream.cpp), so none of them waits for the default one.
class Stream {
 public:
  static Stream& of(c10::Stream handle);
  static Stream& current(int device);
  static c10::Stream from_pool(int device, int priority);

  // Queue a kernel. It must hold no Python object, because a GPU does not need the GIL.
  void launch(Kernel kernel);
  // With nothing queued, run the kernel here and now, as a very fast GPU would. That is what keeps the emulation quick.
  bool run_if_idle(const Kernel& kernel);
  // Run the kernel in its turn, wait for it, and raise what it raises.
  void run_and_wait(const Kernel& kernel);
  Event record();
  void wait_for(Event event);

 private:
  friend Event;
  void work();

  std::mutex launching_, mutex_;
  std::condition_variable changed_;
  std::deque<Kernel> queue_;
  uint64_t launched_ = 0, finished_ = 0;
};

// While this lives, operations go straight to their kernels, past autograd, autocast and Python's modes.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
size_t allocated_bytes(int device);
size_t reserved_bytes(int device);
void set_memory_fraction(double fraction, int device);
void empty_cache();

// The same memory as a CPU tensor, for a kernel to work on. It keeps GPU and pinned memory alive.
at::Tensor host_view(const at::Tensor& tensor);

}  // namespace emulation
