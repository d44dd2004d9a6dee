#include "communicator.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>
#include <set>

namespace emulation {
namespace {

constexpr int kPollMilliseconds = 10;

struct Greeting {
  int rank;
  char gpu[16];
};

sockaddr_un address_of(const std::string& id, int rank) {
  sockaddr_un address{AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "emulated-nccl-%s-%d", id.c_str(), rank);
  return address;
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

std::string header(const std::string& signature, const at::Tensor& tensor) {
  size_t fields[] = {std::hash<std::string>()(signature), tensor.nbytes()};
  return {reinterpret_cast<char*>(fields), sizeof fields};
}

// One rank's part of an exchange.
struct Transfer {
  std::string expected_header, outgoing, incoming;
  size_t sent = 0, received = 0;
  bool is_stuck = false;

  short wanted_events() const { return (sent < outgoing.size()) * POLLOUT | (received < incoming.size()) * POLLIN; }

  void advance(int socket) {
    auto count = [&](ssize_t result) {
      is_stuck |= result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR);
      return std::max<ssize_t>(result, 0);
    };
    if (sent < outgoing.size()) {
      sent += count(send(socket, &outgoing[sent], outgoing.size() - sent, MSG_DONTWAIT | MSG_NOSIGNAL));
    }
    if (received < incoming.size()) {
      received += count(recv(socket, &incoming[received], incoming.size() - received, MSG_DONTWAIT));
    }
    is_stuck |= received >= expected_header.size() && !incoming.starts_with(expected_header);
  }
};

}  // namespace

Communicator::Communicator(const std::string& id, int rank, int size, const std::string& gpu)
    : rank_(rank), sockets_(size, -1) {
  sockaddr_un own = address_of(id, rank);
  int listener = new_socket();
  TORCH_CHECK(!bind(listener, reinterpret_cast<sockaddr*>(&own), sizeof own) && !listen(listener, size), strerror(errno));
  std::set<std::string> gpus{gpu};
  for (int other = 0; other < size; other++) {
    if (other == rank) continue;
    int connection = other < rank ? new_socket() : TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    sockaddr_un address = address_of(id, other);
    while (other < rank && connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address)) usleep(2000);
    Greeting greeting{rank};
    memcpy(greeting.gpu, gpu.data(), sizeof greeting.gpu);
    send(connection, &greeting, sizeof greeting, MSG_NOSIGNAL);
    bool answered = TEMP_FAILURE_RETRY(recv(connection, &greeting, sizeof greeting, MSG_WAITALL)) == sizeof greeting;
    TORCH_CHECK_WITH(DistBackendError, answered, "NCCL error: remote process exited or there was a network error");
    sockets_.at(greeting.rank) = connection;
    gpus.emplace(greeting.gpu, sizeof greeting.gpu);
  }
  close(listener);
  // NCCL's init.cc, initTransportsRank.
  TORCH_CHECK_WITH(DistBackendError, int(gpus.size()) == size, "NCCL error: invalid usage. Duplicate GPU detected");
}

Communicator::~Communicator() {
  for (int socket : sockets_) close(socket);
}

bool Communicator::exchange(const std::string& signature, const std::vector<at::Tensor>& sent,
                            const std::vector<at::Tensor>& received, const std::function<bool()>& give_up) {
  std::vector<Transfer> transfers(sockets_.size());
  for (size_t rank = 0; rank < transfers.size(); rank++) {
    Transfer& transfer = transfers[rank];
    if (sent[rank].defined()) {
      transfer.outgoing = header(signature, sent[rank]);
      transfer.outgoing.append(static_cast<const char*>(sent[rank].const_data_ptr()), sent[rank].nbytes());
    }
    if (received[rank].defined()) {
      transfer.expected_header = header(signature, received[rank]);
      transfer.incoming.resize(transfer.expected_header.size() + received[rank].nbytes());
    }
  }
  Transfer& own = transfers[rank_];
  TORCH_CHECK(own.outgoing.size() == own.incoming.size(), "A rank sends itself more or less than it expects.");
  own.incoming = own.outgoing;
  own.sent = own.received = own.incoming.size();

  while (true) {
    if (give_up()) return false;
    std::vector<pollfd> waiting;
    for (size_t rank = 0; rank < transfers.size(); rank++) {
      Transfer& transfer = transfers[rank];
      if (!transfer.is_stuck) transfer.advance(sockets_[rank]);
      if (transfer.is_stuck || transfer.wanted_events()) {
        waiting.push_back({transfer.is_stuck ? -1 : sockets_[rank], transfer.wanted_events()});
      }
    }
    if (waiting.empty()) break;
    poll(waiting.data(), waiting.size(), kPollMilliseconds);
  }
  for (size_t rank = 0; rank < transfers.size(); rank++) {
    const char* payload = transfers[rank].incoming.data() + transfers[rank].expected_header.size();
    if (received[rank].defined() && received[rank].nbytes()) {
      memcpy(received[rank].data_ptr(), payload, received[rank].nbytes());
    }
  }
  return true;
}

}  // namespace emulation
