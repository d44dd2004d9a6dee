// What emulated_bindings.py needs of the emulation. As in torch's own bindings, whatever waits lets go of the GIL.
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>

#include "driver.h"
#include "nccl.h"

using namespace emulation;

namespace {

const c10::impl::DeviceGuardImplInterface& guard() { return *c10::impl::getDeviceGuardImpl(c10::kCUDA); }

c10::Stream stream_of(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(c10::kCUDA, device), id);
}

// torch registers the base class when torch.distributed is imported, so this is called after that.
py::object nccl_class(py::module scope) {
  return py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(scope, "ProcessGroupNCCL")
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size, py::object options) {
        auto timeout = options.attr("_timeout").cast<std::chrono::milliseconds>();
        return c10::make_intrusive<Nccl>(std::move(store), rank, size, timeout);
      }))
      .def("get_error", &Nccl::getError)
      .def("_set_default_timeout", &Nccl::setTimeout)
      .def("perform_nocolor_split", [](Nccl&, py::object) {})
      .def("_group_start", [](Nccl&) {})
      .def("_group_end", [](Nccl&) {});
}

}  // namespace

PYBIND11_MODULE(emulated_cuda, module) {
  auto define = [&](const char* name, auto function) { module.def(name, torch::wrap_pybind_function_no_gil(function)); };
  pthread_atfork(nullptr, nullptr, [] { torch::utils::set_requires_device_init(c10::kCUDA, true); });
  module.attr("MEMORY") = kGpuMemory;
  module.attr("MODEL") = kGpuModel;
  module.def("nccl_class", [module] { return nccl_class(module); });
  module.def("uuid_of", [](int device) { return py::bytes(uuid_of(device)); });
  module.def("generator_of", [](int device) { return generator_of(device); });
  module.def("device_count", device_count);
  module.def("current_device", current_device);
  module.def("is_in_bad_fork", is_in_bad_fork);
  module.def("has_context", has_context);
  module.def("allocated_bytes", allocated_bytes);
  module.def("reserved_bytes", reserved_bytes);
  module.def("set_memory_fraction", set_memory_fraction);
  module.def("set_device", torch::wrap_pybind_function(set_device));
  module.def("go_back_to_device", [](int device) { guard().uncheckedSetDevice(c10::Device(c10::kCUDA, device)); });
  module.def("current_stream", [](int device) { return guard().getStream(c10::Device(c10::kCUDA, device)).id(); });
  module.def("set_stream", [](int device, c10::StreamId id) { guard().exchangeStream(stream_of(device, id)); });
  module.def("stream_from_pool", [](int priority) { return Stream::from_pool(current_device(), priority).id(); });
  define("empty_cache", [] { empty_cache(); });
  define("synchronize", [] { synchronize_device(current_device()); });
  define("sleep", [](double seconds) {
    Stream::current(current_device()).launch([=] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });

  py::class_<Event>(module, "Event").def(py::init());
  define("record", [](int device, c10::StreamId id) { return Stream::of(stream_of(device, id)).record(); });
  define("make_wait", [](int device, c10::StreamId id, Event event) { Stream::of(stream_of(device, id)).wait_for(event); });
  define("await_event", [](Event event) { event.synchronize(); });
  module.def("has_happened", torch::wrap_pybind_function([](Event event) { return guard().queryEvent(&event); }));
}
