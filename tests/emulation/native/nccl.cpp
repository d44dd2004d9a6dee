#include "nccl.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <random>
#include <thread>

namespace emulation {
namespace {

using at::Tensor;
using c10d::ReduceOp;
using Clock = std::chrono::steady_clock;
using Tensors = Nccl::Tensors;

enum ErrorHandling { kNoHandling = 0, kTearDown = 1, kCleanUpOnly = 2, kSkipCleanUp = 3 };

std::atomic<bool> any_group_timed_out = false;

int setting(const char* name, int fallback) { return getenv(name) ? std::stoi(getenv(name)) : fallback; }

// check_gpu_single_tensor, and ncclDataType in NCCLUtils.hpp, which has no int16 and no wider unsigned types.
Tensor checked_view(const Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
  TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
  static const std::set<at::ScalarType> kTypes{at::kChar, at::kByte, at::kInt, at::kLong, at::kBool, at::kHalf,
      at::kBFloat16, at::kFloat, at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};
  TORCH_CHECK_TYPE(kTypes.contains(tensor.scalar_type()),
                   "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
  return host_view(tensor);
}

Tensors checked_views(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.defined() ? checked_view(tensor) : tensor;
  return tensors;
}

// Undefined for every other rank.
Tensors for_one_rank(const Tensor& tensor, int rank, int size) {
  Tensors tensors(size);
  tensors.at(rank) = tensor;
  return tensors;
}

Tensor fold(const Tensor& all, Tensor (*combine)(const Tensor&, const Tensor&)) {
  Tensor result = all[0];
  for (int64_t rank = 1; rank < all.size(0); rank++) result = combine(result, all[rank]);
  return result;
}

// getNcclReduceOp: a sum of booleans is their maximum. NCCL's FuncSumPostDiv truncates the mean of integers, and its
// FuncMinMax uses fmin and fmax, which drop a NaN.
std::function<Tensor(const Tensor&)> reduction(ReduceOp::RedOpType op, at::ScalarType type) {
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isFloat8Type(type), "Reducing float8 is not emulated.");
  switch (op) {
    case ReduceOp::SUM:
      return [=](const Tensor& all) { return type == at::kBool ? all.amax(0) : all.sum(0, false, type); };
    case ReduceOp::PRODUCT:
      return [=](const Tensor& all) { return all.prod(0, false, type); };
    case ReduceOp::MIN:
      return [](const Tensor& all) { return fold(all, at::fmin); };
    case ReduceOp::MAX:
      return [](const Tensor& all) { return fold(all, at::fmax); };
    case ReduceOp::AVG:
      TORCH_CHECK_TYPE(type != at::kBool, "Cannot use ReduceOp.AVG with boolean inputs");
      return [=](const Tensor& all) {
        return at::isFloatingType(type) ? all.mean(0) : all.sum(0, false, type).div(all.size(0), "trunc");
      };
    default:
      TORCH_CHECK_VALUE(false, "Cannot use this ReduceOp with NCCL");
  }
}

std::function<void(const Tensors&)> copy_into(Tensors outputs) {
  return [outputs](const Tensors& received) {
    for (size_t rank = 0; rank < outputs.size(); rank++) outputs[rank].copy_(received[rank]);
  };
}

// WorkNCCL: waiting makes the current stream wait, and not the host. The future is complete from the start.
class QueuedWork : public c10d::Work {
 public:
  QueuedWork(c10::Stream stream, Tensors outputs, bool blocks_host)
      : device_(stream.device()), end_(Stream::of(stream).record()), outputs_(outputs), blocks_host_(blocks_host) {
    c10::StreamGuard guard(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    future_->markCompleted(outputs);
  }

  bool isCompleted() override { return end_.has_happened(); }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

  bool wait(std::chrono::milliseconds timeout) override {
    TORCH_CHECK_NOT_IMPLEMENTED(timeout == kNoTimeout, "Waiting with a time-out is not emulated.");
    Stream::current(device_.index()).wait_for(end_);
    if (blocks_host_) end_.synchronize();
    return true;
  }

 private:
  c10::Device device_;
  Event end_;
  Tensors outputs_;
  bool blocks_host_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace

Nccl::Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout)
    : Backend(rank, size),
      store_(std::move(store)),
      timeout_(timeout),
      dump_time_(4 * setting("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15'000)),
      error_handling_(setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", kSkipCleanUp)) {
  TORCH_CHECK_VALUE(device_count() > 0, "ProcessGroupNCCL is only supported with GPUs, no GPUs found!");
  static std::once_flag first;
  std::call_once(first, [&] {
    if (setting("TORCH_NCCL_DUMP_ON_TIMEOUT", 1) && setting("TORCH_NCCL_ENABLE_MONITORING", 1)) {
      std::thread(monitor, health_, std::chrono::seconds(setting("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480))).detach();
    }
  });
}

// HeartbeatMonitor::runLoop: after a time-out in any group, the monitor of the process's first group waits and then
// ends the process, unless that group has been aborted or shut down.
void Nccl::monitor(std::shared_ptr<Health> health, std::chrono::seconds patience) {
  while (!any_group_timed_out && !health->closed) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  if (!health->closed) std::this_thread::sleep_for(patience);
  if (!health->closed) std::abort();
}

// abort: kernels that wait just end, and leave their outputs as they are. Nothing raises, and getError stays as it is.
void Nccl::abort() { health_->closed = health_->terminated = true; }

// shutdown: it waits for every kernel that has been launched.
void Nccl::shutdown() {
  std::lock_guard lock(mutex_);
  for (auto& [device, channel] : channels_) {
    if (!health_->terminated) channel.last_kernel.synchronize();
  }
  abort();
}

// initNCCLComm: a communicator is made at the first collective on a device, with an id that rank 0 puts in the store.
Nccl::Channel& Nccl::channel_on(at::Device device) {
  // NCCLComm::getNcclComm.
  TORCH_CHECK_WITH(DistBackendError, !health_->terminated, "NCCL communicator was aborted on rank ", rank_, ".");
  TORCH_CHECK_WITH(DistBackendError, bound_device_id_.value_or(device) == device,
                   "Attempt to perform collective on tensor not on device passed to init_process_group");
  std::lock_guard lock(mutex_);
  if (!channels_.contains(device.index())) {
    std::string key = std::to_string(channels_.size()), id;
    try {
      if (rank_ == 0) store_->set(key, std::to_string(std::random_device()()) + std::to_string(std::random_device()()));
      id = store_->get_to_str(key);
    } catch (const std::exception& error) {
      TORCH_CHECK_WITH(DistBackendError, false, "[", rank_, "] is setting up NCCL communicator: ", error.what());
    }
    auto communicator = std::make_shared<Communicator>(id, rank_, size_, uuid_of(device.index()));
    channels_.emplace(device.index(), Channel{communicator, Stream::from_pool(device.index(), 0)});
  }
  return channels_.at(device.index());
}

// collective: the kernel goes on the current stream, or with async_op on the process group's own, after the current.
Nccl::Work Nccl::launch(Exchange exchange, const Tensors& outputs, bool async) {
  int device = outputs.at(0).get_device();
  Channel& channel = channel_on(outputs[0].device());
  Stream& stream = async ? Stream::of(channel.stream) : Stream::current(device);

  // Watchdog::runLoop: it notes a time-out, leaves time for a dump, and then aborts or ends the process.
  auto give_up = [health = health_, deadline = Clock::now() + timeout_, dump = dump_time_, handling = error_handling_] {
    if (Clock::now() > deadline && !health->terminated) {
      health->error = c10d::ErrorType::TIMEOUT;
      any_group_timed_out = true;
    }
    if (Clock::now() > deadline + dump && !health->terminated && handling != kNoHandling) {
      if (handling != kCleanUpOnly) std::abort();
      health->terminated = true;
    }
    return health->terminated || has_failed();
  };
  {
    std::lock_guard lock(mutex_);
    stream.wait_for(Stream::current(device).record());
    stream.wait_for(channel.last_kernel);  // NCCL's enqueue.cc: a communicator's kernels keep their order.
    stream.launch([exchange = std::move(exchange), communicator = channel.communicator, give_up] {
      Tensors sent, received;
      for (const Tensor& tensor : exchange.sent) sent.push_back(tensor.defined() ? tensor.contiguous() : tensor);
      for (const Tensor& tensor : exchange.expected) {
        received.push_back(tensor.defined() ? at::empty(tensor.sizes(), tensor.options()) : tensor);
      }
      if (communicator->exchange(exchange.signature, sent, received, give_up)) exchange.finish(received);
    });
    channel.last_kernel = stream.record();
    launched_++;
  }
  if (!async) return {};
  return c10::make_intrusive<QueuedWork>(channel.stream, outputs, false);
}

Nccl::Work Nccl::launch_reduction(const std::string& name, const Tensors& inputs, const Tensor& output, ReduceOp op,
                                  bool keeps_result, bool async) {
  Tensor result = checked_view(output);
  auto finish = [result, keeps_result, combine = reduction(op, output.scalar_type())](const Tensors& received) {
    if (keeps_result) result.copy_(combine(at::stack(received)));
  };
  std::string signature = c10::str(name, int(op.op_), output.scalar_type());
  Tensors expected(size_, keeps_result ? result : Tensor());
  return launch({signature, checked_views(inputs), expected, finish}, {output}, async);
}

Nccl::Work Nccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Tensor& tensor = tensors.at(0);
  return launch_reduction("allreduce", Tensors(size_, tensor), tensor, options.reduceOp, true, options.asyncOp);
}

// NCCL's reduce.h: the ring's first rank only sends. Here all but the root do.
Nccl::Work Nccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  Tensor tensor = tensors.at(0).is_complex() && options.reduceOp == ReduceOp::SUM ? at::view_as_real(tensors[0]) : tensors[0];
  int root = options.rootRank;
  return launch_reduction(c10::str("reduce to ", root), for_one_rank(tensor, root, size_), tensor, options.reduceOp,
                          rank_ == root, options.asyncOp);
}

Nccl::Work Nccl::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK(int(inputs.at(0).size()) == size_, "reduce_scatter needs an input for each rank.");
  return launch_reduction("reduce_scatter", inputs[0], outputs.at(0), options.reduceOp, true, options.asyncOp);
}

// NCCL's broadcast.h: the root only sends.
Nccl::Work Nccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Tensor view = checked_view(tensors.at(0));
  int root = options.rootRank;
  auto finish = [view, root](const Tensors& received) { view.copy_(received.at(root)); };
  Tensors sent(size_, rank_ == root ? view : Tensor()), expected = for_one_rank(view, root, size_);
  return launch({c10::str("broadcast from ", root), sent, expected, finish}, tensors, options.asyncOp);
}

Nccl::Work Nccl::allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  TORCH_CHECK(int(outputs.at(0).size()) == size_, "allgather needs an output for each rank.");
  Tensors sent(size_, checked_view(inputs.at(0))), views = checked_views(outputs[0]);
  return launch({"allgather", sent, views, copy_into(views)}, outputs[0], options.asyncOp);
}

Nccl::Work Nccl::alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                               std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) {
  auto parts = [&](const Tensor& whole, std::vector<int64_t> rows) {
    PlainDispatch plain;
    c10d::checkSplitSizes(rows, whole, size_);
    if (rows.empty()) rows.assign(size_, whole.size(0) / size_);
    return checked_view(whole).split_with_sizes(rows);
  };
  Tensors views = parts(output, output_rows);
  return launch({"alltoall", parts(input, input_rows), views, copy_into(views)}, {output}, options.asyncOp);
}

// barrier: an all-reduce that the host waits for. Without a device to go by, torch guesses one from the rank.
Nccl::Work Nccl::barrier(const c10d::BarrierOptions& options) {
  int guessed = channels_.empty() ? rank_ % device_count() : channels_.begin()->first;
  c10::Device device = bound_device_id_.value_or(c10::Device(c10::kCUDA, guessed));
  if (!options.device_ids.empty()) device.set_index(options.device_ids[0]);
  Tensor token = at::zeros({1}, at::TensorOptions(device));
  launch_reduction("allreduce", Tensors(size_, token), token, ReduceOp::SUM, true, true);
  Work work = c10::make_intrusive<QueuedWork>(channels_.at(device.index()).stream, Tensors{token}, true);
  if (options.asyncOp) return work;
  work->wait();
  return {};
}

// gloo takes CUDA tensors by way of the host, but a CPU build lacks that code for all_reduce (ProcessGroupGlooCuda.cpp).
static void allreduce_by_way_of_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  Tensors tensors = first.toTensorVector();
  auto group = (&first)[1].toCustomClass<c10d::ProcessGroup>();
  if (!tensors.at(0).is_cuda() || group->getBackend(c10::kCUDA)->getBackendName() != "gloo") {
    return op.redispatchBoxed(keys.remove(c10::DispatchKey::BackendSelect), stack);
  }
  Tensor staged = tensors[0].cpu();
  first = Tensors{staged};
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  torch::jit::pop(*stack).toCustomClass<c10d::Work>()->wait();
  tensors[0].copy_(staged);
  c10::Stream stream = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(tensors[0].device());
  stack->back() = tensors;
  stack->emplace_back(Nccl::Work(c10::make_intrusive<QueuedWork>(stream, tensors, false)));
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  library.impl("allreduce_", torch::CppFunction::makeFromBoxedFunction<&allreduce_by_way_of_host>());
}

}  // namespace emulation

// DDP insists on a timer for its device, which only feeds its logs. This one never has a measurement.
namespace c10d {
struct SilentTimer : Timer {
  explicit SilentTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, SilentTimer)
}  // namespace c10d
