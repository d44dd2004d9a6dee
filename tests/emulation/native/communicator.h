// Stands in for an NCCL communicator. Its ranks swap bytes over Unix sockets, so all of them are on this machine.
#pragma once
#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

namespace emulation {

class Communicator {
 public:
  // Like ncclCommInitRank in blocking mode, this returns only when all ranks have come, and nothing can abort it.
  Communicator(const std::string& id, int rank, int size, const std::string& gpu);
  ~Communicator();

  // Send `sent[r]` to each rank r and fill `received[r]` from it. Each is a contiguous CPU tensor, or undefined
  // where nothing travels. As with NCCL's buffers, a small send is over before its receiver has come.
  // Returns false, with nothing received, once `give_up` says so. A rank that has died, has aborted or is in a
  // collective with another `signature` never answers: within a node, NCCL notices none of these.
  bool exchange(const std::string& signature, const std::vector<at::Tensor>& sent,
                const std::vector<at::Tensor>& received, const std::function<bool()>& give_up);

 private:
  int rank_;
  std::vector<int> sockets_;
};

}  // namespace emulation
