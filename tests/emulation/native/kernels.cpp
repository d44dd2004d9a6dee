// Every operation on a CUDA tensor: it is torch's CPU kernel on the same memory, launched on the current stream.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <map>

#include "runtime.h"

namespace emulation {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;
using Convert = std::function<Tensor(const Tensor&)>;

const c10::DispatchKeySet kCuda(c10::DispatchKey::CUDA), kCpu(c10::DispatchKey::CPU);

IValue map_tensors(const IValue& value, const Convert& convert) {
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : Tensor();
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, convert));
  return list;
}

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

// What a kernel gets of an ordinary CPU tensor: the values that it had at the launch.
Tensor snapshot(const Tensor& tensor) {
  PlainDispatch plain;
  Tensor copy = host_view(tensor).clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

Tensor shaped_like(const Tensor& tensor, c10::Device device) {
  return at::empty_strided(tensor.sizes(), tensor.strides(), at::TensorOptions(device).dtype(tensor.dtype()));
}

// ScatterGatherKernel.cu, Indexing.cu and others check indices with CUDA_KERNEL_ASSERT, where the CPU raises.
bool is_device_side_assert(const c10::OperatorHandle& op, const std::string& message) {
  return op.schema().name() == "aten::_assert_async" || message.find("out of bounds") != std::string::npos ||
         message.find("index out of range") != std::string::npos;
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, Stack arguments) : op_(op), arguments_(std::move(arguments)) { find_device(); }

  Stack run() {
    Stream& stream = Stream::current(device_.index());
    Stack results = for_the_cpu(host_view, generator_of(device_.index()));
    Kernel compute = [&] { op_.callBoxed(results); };
    try {
      if (must_wait()) {
        stream.run_and_wait(compute);
      } else if (!stream.run_if_idle(compute)) {
        return queue_on(stream, std::move(results));
      }
    } catch (const c10::Error& error) {
      if (has_failed() || !is_device_side_assert(op_, error.msg())) throw;
      Stack outputs = outputs_like(shapes());
      fail_for_good(error.msg());
      return outputs;
    }
    Stack outputs = outputs_like(results);
    deliver(results, views_of(outputs));
    return outputs;
  }

 private:
  // ATen/core/op_registration/adaption.h: tensors must share a device. CPU scalars and lists of indices are let through.
  void find_device() {
    std::optional<c10::Device> found;
    for (const Tensor& tensor : tensors_in(arguments_)) found = found || !tensor.is_cuda() ? found : tensor.device();
    TORCH_CHECK_NOT_IMPLEMENTED(found, op_.schema().name(), " is not emulated.");
    device_ = *found;
    for (const IValue& argument : arguments_) {
      for (const Tensor& tensor : tensors_in(argument)) {
        bool exempt = tensor.is_cpu() && (tensor.dim() == 0 || argument.isOptionalTensorList());
        TORCH_CHECK(exempt || tensor.device() == device_, "Expected all tensors to be on the same device, but found ",
                    device_, " and ", tensor.device(), " in ", op_.schema().name());
      }
      TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    }
  }

  // CUDA semantics, "Asynchronous execution": the host waits when it needs a value, or a size that depends on values.
  bool must_wait() const {
    bool sized_by_indices = op_.schema().name() == "aten::index";  // Its masks have been made indices by now.
    bool gives_values = std::ranges::any_of(op_.schema().returns(), [](const c10::Argument& returned) {
      return returned.type()->kind() != c10::TypeKind::TensorType && returned.type()->kind() != c10::TypeKind::ListType;
    });
    return gives_values || (op_.hasTag(at::Tag::dynamic_output_shape) && !sized_by_indices);
  }

  Stack queue_on(Stream& stream, Stack inputs) {
    Stack outputs = outputs_like(shapes());
    stream.launch([op = op_, inputs = std::move(inputs), views = views_of(outputs)]() mutable {
      op.callBoxed(inputs);
      deliver(inputs, views);
    });
    return outputs;
  }

  Stack for_the_cpu(const Convert& convert, const at::Generator& generator) const {
    std::map<c10::TensorImpl*, Tensor> done;  // Kernels ask whether two arguments are the same tensor.
    auto once = [&](const Tensor& tensor) {
      Tensor& known = done[tensor.unsafeGetTensorImpl()];
      return known.defined() ? known : known = tensor.is_cuda() ? convert(tensor) : snapshot(tensor);
    };
    Stack result;
    for (size_t index = 0; index < arguments_.size(); index++) {
      static const c10::TypePtr kGenerator = c10::OptionalType::create(c10::GeneratorType::get());
      const c10::Argument& formal = op_.schema().arguments()[index];
      const IValue& argument = arguments_[index];
      if (*formal.type() == *kGenerator) {
        result.emplace_back(generator);
      } else if (formal.is_out() && argument.isTensor() && !done.contains(argument.toTensor().unsafeGetTensorImpl())) {
        // Some kernels resize their output on the way, so they get one of their own.
        PlainDispatch plain;
        result.emplace_back(at::empty_strided({0}, {1}, at::TensorOptions().dtype(argument.toTensor().dtype())));
      } else {
        result.push_back(map_tensors(argument, once));
      }
    }
    return result;
  }

  // The argument that a result is, as in `add_` or `out=`.
  const IValue* written_argument(size_t result) const {
    const c10::AliasInfo* alias = op_.schema().returns()[result].alias_info();
    for (size_t index = 0; alias && index < arguments_.size(); index++) {
      const c10::AliasInfo* other = op_.schema().arguments()[index].alias_info();
      if (other && other->beforeSets() == alias->beforeSets()) return &arguments_[index];
    }
    return nullptr;
  }

  // Results of the right shapes, before the inputs have their values: the kernel is tried on zeros.
  Stack shapes() const {
    Stack known;
    for (size_t index = 0; index < op_.schema().returns().size(); index++) {
      const IValue* argument = written_argument(index);
      if (argument && argument->toTensor().numel() > 0) known.push_back(*argument);
    }
    if (known.size() == op_.schema().returns().size()) return known;
    PlainDispatch plain;
    auto zeros = [](const Tensor& tensor) { return shaped_like(tensor, c10::kCPU).zero_(); };
    Stack results = for_the_cpu(zeros, at::detail::createCPUGenerator());
    op_.callBoxed(results);
    return results;
  }

  Stack outputs_like(const Stack& results) const {
    PlainDispatch plain;
    Stack outputs;
    for (size_t index = 0; index < results.size(); index++) {
      if (const IValue* argument = written_argument(index)) {
        if (argument->toTensor().numel() == 0) argument->toTensor().resize_(results[index].toTensor().sizes());
        outputs.push_back(*argument);
      } else {
        outputs.push_back(map_tensors(results[index], [&](const Tensor& t) { return shaped_like(t, device_); }));
      }
    }
    return outputs;
  }

  static std::vector<Tensor> views_of(const Stack& outputs) {
    std::vector<Tensor> views = tensors_in(outputs);
    for (Tensor& view : views) view = host_view(view);
    return views;
  }

  static void deliver(const Stack& results, const std::vector<Tensor>& views) {
    PlainDispatch plain;
    std::vector<Tensor> computed = tensors_in(results);
    TORCH_CHECK(computed.size() == views.size(), "An operation with optional results is not emulated.");
    for (size_t index = 0; index < views.size(); index++) {
      TORCH_CHECK(computed[index].sizes() == views[index].sizes(), "Resizing a tensor that holds values is not emulated.");
      if (computed[index].const_data_ptr() != views[index].const_data_ptr()) views[index].copy_(computed[index]);
    }
  }

  c10::OperatorHandle op_;
  Stack arguments_;
  c10::Device device_ = c10::kCUDA;
};

// For operations that touch no values, the CPU's code is right for any device.
void change_metadata(const c10::OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kCpu, stack); }

void run_operation(const c10::OperatorHandle& op, Stack* stack) {
  const auto& returns = op.schema().returns();
  if (!returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite()) {
    return change_metadata(op, stack);
  }
  for (IValue& output : Launch(op, torch::jit::pop(*stack, op.schema().arguments().size())).run()) {
    stack->push_back(std::move(output));
  }
}

void resize(const c10::OperatorHandle& op, Stack* stack) {
  Tensor tensor = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard guard(tensor.device());
  bool is_busy = tensor.numel() > 0 && !Stream::current(tensor.get_device()).record().has_happened();
  const void* before = tensor.storage().data();
  change_metadata(op, stack);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_busy || tensor.storage().data() == before, "Growing a tensor in use is not emulated.");
}

// ATen/native/cuda/Copy.cu. A copy to or from the host waits for the stream, unless it is non_blocking. Pinned memory
// is then read or written when the stream gets there. Between two GPUs, each one's stream waits for the other's.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  PlainDispatch plain;
  const Tensor& host = target.is_cuda() ? source : target;
  bool deferred = host.is_cuda() || (non_blocking && is_pinned(host.const_data_ptr()));
  Tensor to = host_view(target);
  Tensor from = (deferred || source.is_cuda() ? host_view(source) : snapshot(source)).expand(target.sizes());
  if (target.numel() == 0) return target;
  Kernel kernel = [to, from] { to.copy_(from); };
  Stream& stream = Stream::current((source.is_cuda() ? source : target).get_device());
  if (!deferred && !(non_blocking && target.is_cuda())) {
    stream.run_and_wait(kernel);
    return target;
  }
  Stream& receiver = target.is_cuda() ? Stream::current(target.get_device()) : stream;
  stream.wait_for(receiver.record());
  if (!stream.run_if_idle(kernel)) stream.launch(kernel);
  receiver.wait_for(stream.record());
  return target;
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, device_allocator(), kCuda, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kCuda, c10::dtype_or_default(dtype));
}

// Memory is never handed out again while a kernel uses it, so there is nothing to record.
void record_stream(Tensor&, at::Stream) {}

}  // namespace

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operation>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream", record_stream);
  library.impl("resize_", torch::CppFunction::makeFromBoxedFunction<&resize>());
  for (const char* name : {"set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&change_metadata>());
  }
}

}  // namespace emulation
