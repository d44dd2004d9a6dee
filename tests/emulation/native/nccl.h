// Stands in for torch's ProcessGroupNCCL. Comments name the function there from which a rule is taken.
// A collective that is not listed here raises "Backend nccl does not support ...".
#pragma once
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>

#include "communicator.h"
#include "runtime.h"

namespace emulation {

class Nccl : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Work = c10::intrusive_ptr<c10d::Work>;

  Nccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size, std::chrono::milliseconds timeout);
  ~Nccl() override { abort(); }

  const std::string getBackendName() const override { return "nccl"; }
  bool supportsSplitting() const override { return true; }  // torch connects at once only if this is so.
  void eagerConnectSingleDevice(at::Device device) override { channel_on(device); }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return launched_; }
  c10d::ErrorType getError() override { return health_->error; }
  void abort() override;
  void shutdown() override;

  Work broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Work allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Work reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Work allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Work reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ReduceScatterOptions& options) override;
  Work alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                     std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) override;
  Work barrier(const c10d::BarrierOptions& options) override;

 private:
  // Queued kernels share this, since they may outlive the process group.
  struct Health {
    std::atomic<bool> terminated = false, closed = false;  // The watchdog can terminate it, and only its owner close it.
    std::atomic<c10d::ErrorType> error = c10d::ErrorType::SUCCESS;
  };

  // torch keeps a communicator and a stream for each device that a process group is used on.
  struct Channel {
    std::shared_ptr<Communicator> communicator;
    c10::Stream stream;
    Event last_kernel;
  };

  // What one rank sends to each rank and expects from each, and how the latter becomes its output.
  struct Exchange {
    std::string signature;
    Tensors sent, expected;
    std::function<void(const Tensors& received)> finish;
  };

  static void monitor(std::shared_ptr<Health> health, std::chrono::seconds patience);
  Channel& channel_on(at::Device device);
  Work launch(Exchange exchange, const Tensors& outputs, bool async);
  Work launch_reduction(const std::string& name, const Tensors& inputs, const at::Tensor& output, c10d::ReduceOp op,
                        bool keeps_result, bool async);

  c10::intrusive_ptr<c10d::Store> store_;
  std::chrono::milliseconds timeout_, dump_time_;
  int error_handling_;
  std::atomic<uint64_t> launched_ = 0;
  std::shared_ptr<Health> health_ = std::make_shared<Health>();
  std::mutex mutex_;
  std::map<int, Channel> channels_;
};

}  // namespace emulation
