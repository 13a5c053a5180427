// What torch asks of a CUDA back end: memory, a device guard, generators, hooks and kernels.
// The memory is the host's, and each kernel is the CPU's, run on aliases of its arguments.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

using namespace c10;
using at::Tensor;

int device_count = 1;
thread_local DeviceIndex current_device = 0;
thread_local StreamId current_stream = 0;
void (*on_host_wait)(const char*) = nullptr;

Device resolved(std::optional<Device> device) {
  DeviceIndex index = device && device->has_index() ? device->index() : current_device;
  TORCH_CHECK(index < device_count, "CUDA error: invalid device ordinal");
  return {kCUDA, index};
}

// ---- Memory

// Blocks by address. It is never destroyed, since tensors outlive static objects.
struct Heap {
  std::mutex mutex;
  std::map<const char*, size_t> blocks;
  int64_t bytes = 0, peak = 0;

  // New memory reads as NaN or -1, so that a read of what was never written shows.
  void* take(size_t size) {
    if (size == 0) return nullptr;
    void* block = std::memset(alloc_cpu(size), 0xff, size);
    std::lock_guard lock(mutex);
    blocks[static_cast<char*>(block)] = size;
    peak = std::max(peak, bytes += size);
    return block;
  }

  void give_back(void* block) {
    std::lock_guard lock(mutex);
    bytes -= blocks.extract(static_cast<char*>(block)).mapped();
    free_cpu(block);
  }

  bool holds(const void* address) {
    std::lock_guard lock(mutex);
    auto after = blocks.upper_bound(static_cast<const char*>(address));
    return after != blocks.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }
};

Heap& device_heap = *new Heap;
Heap& pinned_heap = *new Heap;

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t size) override {
    void* block = device_heap.take(size);
    return {block, block, [](void* p) { device_heap.give_back(p); }, resolved({})};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} device_memory;

struct PinnedMemory : at::HostAllocator {
  DataPtr allocate(size_t size) override {
    void* block = pinned_heap.take(size);
    return {block, block, [](void* p) { pinned_heap.give_back(p); }, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool record_event(void*, void*, Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
} pinned_memory;

// ---- Devices, streams and events, as torch's C++ sees them

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, current_device}; }
  void setDevice(Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    return {kCUDA, std::exchange(current_device, resolved(device).index())};
  }
  DeviceIndex deviceCount() const noexcept override { return device_count; }

  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, resolved(device), current_stream);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, resolved(device));
  }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> last = 0;
    return Stream(Stream::UNSAFE, resolved(device), ++last);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { on_host_wait("Event.synchronize"); }
  void synchronizeStream(const Stream&) const override { on_host_wait("Stream.synchronize"); }
  void synchronizeDevice(DeviceIndex) const override { on_host_wait("synchronize"); }
} guard;

// ---- Random numbers

// As on a GPU, a seed gives other numbers here than it gives on the CPU.
struct DeviceGenerator : GeneratorImpl {
  static constexpr uint64_t kSalt = 0x5bd1e995;
  at::Generator host = at::detail::createCPUGenerator(default_rng_seed_val ^ kSalt);

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(resolved(Device(kCUDA, index)), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed ^ kSalt); }
  uint64_t current_seed() const override { return host.current_seed() ^ kSalt; }
  uint64_t seed() override { return host.seed() ^ kSalt; }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->host = host.clone();
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto& generators = *new std::map<DeviceIndex, at::Generator>;
  index = resolved(Device(kCUDA, index)).index();
  return generators.try_emplace(index, at::make_generator<DeviceGenerator>(index)).first->second;
}

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool isPinnedPtr(const void* address) const override { return pinned_heap.holds(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

// ---- Kernels

const DispatchKeySet kOnDevice(DispatchKey::CUDA), kOnHost(DispatchKey::CPU);

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
             std::optional<Device> device, std::optional<bool> pinned,
             std::optional<MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on(resolved(device));
  return at::detail::empty_generic(
      sizes, &device_memory, kOnDevice, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device> device,
                     std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on(resolved(device));
  return at::detail::empty_strided_generic(
      sizes, strides, &device_memory, kOnDevice, dtype_or_default(dtype));
}

Tensor laid_out_as(const Tensor& model, Storage storage, DispatchKeySet keys) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, model.dtype());
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  impl->_set_conj(model.is_conj());
  impl->_set_neg(model.is_neg());
  return tensor;
}

// The same bytes as a CPU tensor, which keeps them alive.
Tensor host_alias(const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr bytes(
      owner->mutable_data(), owner, [](void* p) { delete static_cast<Storage*>(p); }, Device(kCPU));
  Storage storage({}, owner->nbytes(), std::move(bytes), GetCPUAllocator(), /*resizable=*/true);
  return laid_out_as(tensor, std::move(storage), kOnHost);
}

Tensor device_copy(const Tensor& tensor) {
  size_t size = tensor.storage().nbytes();
  Storage storage({}, size, &device_memory, /*resizable=*/true);
  if (size) std::memcpy(storage.mutable_data(), tensor.storage().data(), size);
  return laid_out_as(tensor, std::move(storage), kOnDevice);
}

// `value` with `change` applied to each tensor in it.
IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(mapped(item, change));
  return list;
}

// Runs an operation's CPU kernel, after the checks and the waits that its CUDA kernel has.
struct OnHost : OperatorKernel {
  bool waits, takes_host_scalars;
  OnHost(bool waits, bool takes_host_scalars)
      : waits(waits), takes_host_scalars(takes_host_scalars) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    const FunctionSchema& schema = op.schema();
    const char* name = schema.name().c_str() + std::strlen("aten::");
    auto arguments = stack->end() - schema.arguments().size();
    Device device = device_of(schema, &*arguments);
    DeviceGuard on(device);
    std::vector<std::pair<Tensor, Tensor>> aliases;
    bool must_wait = waits;

    for (const Argument& argument : schema.arguments()) {
      IValue& value = *arguments++;
      bool is_index = value.isOptionalTensorList();
      bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
      bool may_be_scalar = (takes_host_scalars && !is_written) || argument.name() == "lr";
      if (value.isDevice()) value = Device(kCPU);
      if (argument.name() == "generator") value = host_generator(value);
      if (argument.name() == "output_size" && schema.name() == "aten::repeat_interleave")
        must_wait |= value.isNone();
      value = mapped(value, [&](const Tensor& tensor) {
        // A mask's `nonzero` is read by the host, and the host's indices go up in a blocking copy.
        must_wait |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
        if (tensor.is_cpu() && (is_index || (may_be_scalar && tensor.dim() == 0))) return tensor;
        TORCH_CHECK(tensor.device() == device,
                    "Expected all tensors to be on the same device, but found ", device, " and ",
                    tensor.device(), " (the argument ", argument.name(), " of ", name, ")");
        // These kernels take a number, and read a tensor that stands for it with `item`.
        must_wait |= argument.name() == "value" && std::strstr(name, "_fill");
        for (auto& [own, alias] : aliases)
          if (own.is_same(tensor)) return alias;
        return aliases.emplace_back(tensor, host_alias(tensor)).second;
      });
    }
    if (must_wait) on_host_wait(name);
    {
      impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset | autocast_dispatch_keyset);
      op.redispatchBoxed(kOnHost, stack);
    }

    for (auto& [own, alias] : aliases) follow_resize(own, alias);
    for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
      *result = mapped(*result, [&](const Tensor& tensor) {
        for (auto& [own, alias] : aliases)
          if (alias.is_same(tensor)) return own;
        return device_copy(tensor);
      });
  }

  static Device device_of(const FunctionSchema& schema, const IValue* arguments) {
    std::optional<Device> found;
    for (size_t i = 0; i < schema.arguments().size() && !found; ++i) {
      if (arguments[i].isDevice()) found = arguments[i].toDevice();
      mapped(arguments[i], [&](const Tensor& tensor) {
        if (tensor.is_cuda() && !found) found = tensor.device();
        return tensor;
      });
    }
    return resolved(found);
  }

  static at::Generator host_generator(const IValue& given) {
    at::Generator generator = given.isNone() ? default_generator(-1) : given.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    return generator.get<DeviceGenerator>()->host;
  }

  // A kernel may give its `out` another shape, and with that other memory.
  static void follow_resize(const Tensor& own, const Tensor& alias) {
    TensorImpl* impl = own.unsafeGetTensorImpl();
    if (alias.storage().data() != own.storage().data())
      impl->set_storage_keep_dtype(device_copy(alias).storage());
    if (alias.sizes() != own.sizes() || alias.strides() != own.strides())
      impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
};

// For views and the like, whose CPU kernels take a tensor of any device.
void as_on_cpu(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  op.redispatchBoxed(kOnHost, stack);
}

torch::Library& aten() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  return library;
}

impl::DeviceGuardImplRegistrar guard_registrar(kCUDA, &guard);
at::RegistererCUDAHooksRegistry hooks_registrar(
    "CUDAHooks", at::CUDAHooksRegistry(), at::RegistererCUDAHooksRegistry::DefaultCreator<Hooks>);

}  // namespace

TORCH_LIBRARY(emulated, library) {
  library.def("host_alias(Tensor tensor) -> Tensor");
  library.impl("host_alias", DispatchKey::CUDA, host_alias);
  library.impl("host_alias", DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  library.def("default_generator(int index) -> Generator?",
              [](int64_t index) { return std::optional(default_generator(index)); });
}

extern "C" {

void start(int devices, void (*callback)(const char*)) {
  device_count = devices;
  on_host_wait = callback;
  SetAllocator(kCUDA, &device_memory);
  at::setHostAllocator(kCUDA, &pinned_memory);
  aten().impl("empty.memory_format", empty);
  aten().impl("empty_strided", empty_strided);
}

void add_view_kernel(const char* name) {
  aten().impl(name, torch::CppFunction::makeFromBoxedFunction<as_on_cpu>());
}

void add_kernel(const char* name, bool waits, bool takes_host_scalars) {
  auto kernel = std::make_unique<OnHost>(waits, takes_host_scalars);
  aten().impl(name, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
}

void swap_memory(StorageImpl* storage, StorageImpl* other) {
  size_t size = storage->nbytes();
  other->set_data_ptr_noswap(storage->set_data_ptr(std::move(other->mutable_data_ptr())));
  storage->set_nbytes(other->nbytes());
  other->set_nbytes(size);
}

int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
int64_t allocated_bytes() { return device_heap.bytes; }
int64_t peak_bytes() { return device_heap.peak; }
void reset_peak() { device_heap.peak = device_heap.bytes; }
}
