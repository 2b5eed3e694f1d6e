// The native half of mock_device.py. Python cannot give a backend an allocator, a generator or
// resizable storages. Only narrow headers are included, to keep the build short.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <set>

namespace at::autocast {
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
ScalarType get_autocast_dtype(DeviceType);
}  // namespace at::autocast

namespace {
using at::Tensor;
using c10::DataPtr, c10::DispatchKey, c10::IValue, c10::OperatorHandle, c10::Storage;
using torch::jit::Stack;

constexpr auto kMock = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kMock, 0);
const c10::DispatchKeySet kCpuKeys(DispatchKey::CPU);
constexpr uintptr_t kTag = uintptr_t{1} << 54;  // No host address has this bit.
std::atomic<int64_t> allocated{0}, peak{0}, waits{0};

void* untag(const void* data) { return (void*)(uintptr_t(data) & ~kTag); }

struct Block {
  DataPtr host;
  size_t size = 0;
  ~Block() { allocated -= size; }
};
using Share = std::shared_ptr<Block>;
void drop(void* share) { delete static_cast<Share*>(share); }

// Turns host memory into device memory.
DataPtr adopt(DataPtr host, size_t size) {
  if (!host.get()) return {nullptr, kDevice};
  void* tagged = (void*)(uintptr_t(host.get()) | kTag);
  int64_t now = allocated += size;
  for (int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {}
  return {tagged, new Share(new Block{std::move(host), size}), drop, kDevice};
}

struct Allocator : c10::DeviceAllocator {
  DataPtr allocate(size_t n) override { return adopt(c10::GetCPUAllocator()->allocate(n), n); }
  void copy_data(void* to, const void* from, size_t n) const override {
    if (n && from) std::memcpy(untag(to), untag(from), n);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { peak = allocated.load(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated;
    stats.allocated_bytes[0].peak = peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
} allocator;

std::mutex pinned_lock;
std::map<const char*, size_t, std::greater<>> pinned;

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t n) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(n + 1);
    std::lock_guard guard(pinned_lock);
    pinned[(char*)data] = n;
    return {data, data, release, at::kCPU};
  }
  static void release(void* data) {
    std::lock_guard guard(pinned_lock);
    pinned.erase((char*)data);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }
} pinned_allocator;

struct Generator : c10::GeneratorImpl {
  at::Generator host;
  explicit Generator(at::Generator host)
      : GeneratorImpl(kDevice, c10::DispatchKeySet(DispatchKey::PrivateUse1)), host(host) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_state(const c10::TensorImpl& s) override { host.unsafeGetGeneratorImpl()->set_state(s); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override { return new Generator(host.clone()); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>(at::detail::createCPUGenerator());
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard guard(pinned_lock);
    auto it = pinned.lower_bound((const char*)data);
    return it != pinned.end() && data <= it->first + it->second;
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t n) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    DataPtr fresh = allocator.allocate(n);
    allocator.copy_data(fresh.get(), storage.data(), std::min(n, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(n);
  }
} hooks;

// One device, on which all work has finished by the time it is queued.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kMock> {
  using Stream = c10::Stream;
  static Stream only() { return Stream(Stream::DEFAULT, kDevice); }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  Stream getStream(c10::Device) const noexcept override { return only(); }
  Stream getDefaultStream(c10::Device) const override { return only(); }
  Stream getNewStream(c10::Device, int) const override { return only(); }
  Stream exchangeStream(Stream) const noexcept override { return only(); }
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// Shares the memory but not the storage, so that use counts stay as they are.
Storage host_storage(const Storage& storage, bool resizable) {
  auto* share = storage.data_ptr().cast_context<Share>(drop);
  DataPtr data(untag(storage.data()), share ? new Share(*share) : nullptr, drop, at::kCPU);
  return {{}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), resizable};
}

Tensor like(const Tensor& model, Storage storage) {
  auto key = storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), model.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj()) impl->_set_conj(true);
  if (model.is_neg()) impl->_set_neg(true);
  return tensor;
}

void check_memory(const Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().data(), "This mock tensor has no memory");
}

template <class F>
void map_tensors(IValue& value, const F& f) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = f(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      IValue item = list.get(i);
      map_tensors(item, f);
      list.set(i, std::move(item));
    }
    value = std::move(list);
  }
}

// Runs the CPU kernel on aliases of the operands, and relabels what it returns.
void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  struct Memory { Storage mock, host; const void* data; };
  std::vector<Memory> memories;
  std::vector<std::pair<Tensor, Tensor>> operands;  // As given, and as the kernel sees them.

  size_t base = stack->size() - schema.arguments().size();
  if (name == "aten::copy_")
    waits += (*stack)[base].toTensor().is_cpu() != (*stack)[base + 1].toTensor().is_cpu() &&
             !(*stack)[base + 2].toBool();
  waits += name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero";
  for (size_t i = base; i < stack->size(); i++) {
    auto& value = (*stack)[i];
    const auto& argument = schema.arguments()[i - base];
    if (value.isDevice() && value.toDevice().type() == kMock) value = c10::Device(at::kCPU);
    if (value.isGenerator() && value.toGenerator().defined()) {
      auto given = value.toGenerator();
      TORCH_CHECK(given.device().type() == kMock,
                  "Expected a 'mock' device type for generator but found '", given.device(), "'");
      value = given.get<Generator>()->host;
    }
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool may_mix = name == "aten::copy_" || value.isOptionalTensorList();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.is_privateuseone()) {
        TORCH_CHECK(may_mix || (tensor.is_cpu() && !tensor.dim() && !written),
                    "Expected all tensors to be on the same device, but found at least two "
                    "devices, mock:0 and ", tensor.device(), "! (argument ", argument.name(),
                    " of ", name, ")");
        return operands.emplace_back(tensor, tensor).second;
      }
      if (name != "aten::resize_") check_memory(tensor);
      for (auto& [given, seen] : operands)
        if (given.is_same(tensor)) return seen;
      const Storage& storage = tensor.storage();
      size_t at = 0;
      while (at < memories.size() && !memories[at].mock.is_alias_of(storage)) at++;
      if (at == memories.size())
        memories.push_back(
            {storage, host_storage(storage, storage.resizable()), untag(storage.data())});
      return operands.emplace_back(tensor, like(tensor, memories[at].host)).second;
    });
  }

  {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    op.redispatchBoxed(kCpuKeys, stack);
  }

  auto take = [](const Storage& host) {
    return adopt(host.set_data_ptr({host.mutable_data(), at::kCPU}), host.nbytes());
  };
  for (auto& [mock, host, data] : memories)
    if (host.data() != data) {  // The kernel grew it.
      mock.set_data_ptr_noswap(take(host));
      mock.set_nbytes(host.nbytes());
    }
  auto relabel = [&](const Tensor& tensor) {
    const Storage& host = tensor.storage();
    for (auto& memory : memories)
      if (memory.host.is_alias_of(host)) return memory.mock;
    bool sole = host.unique() && tensor.use_count() == 1;
    DataPtr data = sole ? take(host) : allocator.clone(host.data(), host.nbytes());
    memories.push_back({{{}, host.nbytes(), std::move(data), &allocator, true}, host, nullptr});
    return memories.back().mock;
  };
  for (auto& [given, seen] : operands) {
    if (given.is_same(seen)) continue;
    auto* impl = given.unsafeGetTensorImpl();
    if (Storage now = relabel(seen); !now.is_alias_of(given.storage()))
      impl->set_storage_keep_dtype(now);
    if (given.sizes() != seen.sizes() || given.strides() != seen.strides() ||
        given.storage_offset() != seen.storage_offset())
      impl->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
  }
  for (size_t i = base; i < stack->size(); i++)
    map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [given, seen] : operands)
        if (seen.is_same(result)) return given;
      return like(result, relabel(result));
    });
}

// The CPU kernels of views read only metadata, so they serve any device as they are.
void run_as_is(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(kCpuKeys, stack); }

void set_storage(const OperatorHandle& op, Stack* stack) {
  // The CPU kernel would grow a short storage through its device pointer.
  auto args = torch::jit::last(*stack, 5);
  Storage storage = args[1].toStorage();
  auto sizes = args[3].toIntVector(), strides = args[4].toIntVector();
  size_t item = args[0].toTensor().itemsize(), offset = args[2].toInt();
  size_t n = strides.empty() ? at::detail::computeStorageNbytesContiguous(sizes, item, offset)
                             : at::detail::computeStorageNbytes(sizes, strides, item, offset);
  if (storage.device_type() == kMock && c10::multiply_integers(sizes) && n > storage.nbytes())
    hooks.resizePrivateUse1Bytes(storage, n);
  run_as_is(op, stack);
}

void set_empty(const OperatorHandle&, Stack* stack) {
  auto* impl = stack->back().toTensor().unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(Storage({}, 0, &allocator, true));
  impl->set_sizes_and_strides(c10::IntArrayRef{0}, c10::IntArrayRef{1}, 0);
}

// Lets `param.data = ...` cross between the host and the device, as it does for CUDA.
void shallow_copyable(const OperatorHandle&, Stack* stack) {
  bool able = true;
  for (int i = 0; i < 2; i++) {
    Tensor tensor = torch::jit::pop(*stack).toTensor();
    able &= tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_privateuseone());
  }
  stack->emplace_back(able);
}

void as_cpu(const OperatorHandle&, Stack* stack) {
  Tensor tensor = stack->back().toTensor();
  TORCH_CHECK(tensor.is_privateuseone(), "Expected a mock tensor, but it is on ", tensor.device());
  check_memory(tensor);
  stack->back() = like(tensor, host_storage(tensor.storage(), false));
}

enum Policy { kLower, kFloat, kWidest };

template <Policy policy>
void autocast(const OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  auto dtype = policy == kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kMock);
  auto first = stack->end() - op.schema().arguments().size();
  for (auto it = first; policy == kWidest && it != stack->end(); ++it)
    map_tensors(*it, [&](const Tensor& tensor) {
      if (tensor.is_privateuseone() && tensor.scalar_type() == at::kFloat) dtype = at::kFloat;
      return tensor;
    });
  for (auto it = first; it != stack->end(); ++it)
    map_tensors(*it, [&](const Tensor& t) { return at::autocast::cached_cast(dtype, t, kMock); });
  op.callBoxed(stack);
}

template <c10::KernelFunction::BoxedKernelFunction* f>
torch::CppFunction boxed() { return torch::CppFunction::makeFromBoxedFunction<f>(); }

// Never freed: the registrations last as long as the process.
torch::Library& library(const char* space, std::optional<DispatchKey> key) {
  auto kind = key ? torch::Library::IMPL : torch::Library::DEF;
  return *new torch::Library(kind, space, key, __FILE__, __LINE__);
}
}  // namespace

extern "C" void mock_autocast(const char* name, int policy) {
  static auto& casts = library("aten", DispatchKey::AutocastPrivateUse1);
  casts.impl(name, policy == kLower   ? boxed<autocast<kLower>>()
                   : policy == kFloat ? boxed<autocast<kFloat>>()
                                      : boxed<autocast<kWidest>>());
}

extern "C" int mock_waits() { return waits; }

extern "C" void mock_install() {
  c10::SetAllocator(kMock, &allocator);
  c10::impl::registerDeviceGuard(kMock, new Guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  library("mock", {}).def("as_cpu(Tensor tensor) -> Tensor", boxed<as_cpu>());
  library("_", DispatchKey::PrivateUse1).fallback(boxed<run_on_host>());
  library("_", DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  for (auto key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1})
    library("aten", key).impl("_has_compatible_shallow_copy_type", boxed<shallow_copyable>());

  // A generic kernel outranks the fallback, so whatever has a CPU kernel is named here, along
  // with the generic kernels that would look for a real backend.
  const std::set<std::string> generic{"aten::copy_", "aten::convolution", "aten::_convolution",
                                      "aten::convolution_backward"};
  auto& aten = library("aten", DispatchKey::PrivateUse1);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& id : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(id);
    if (!op || !id.name.starts_with("aten::")) continue;
    bool named = generic.count(id.name) && id.overload_name.empty();
    if (!named && !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    const auto& results = op->schema().returns();
    bool view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
    std::string name = c10::toString(id);
    bool as_is = view || id.name == "aten::set_" || id.name == "aten::is_set_to";
    bool may_grow = name == "aten::set_.source_Storage_storage_offset";
    aten.impl(name.c_str(), may_grow               ? boxed<set_storage>()
                            : name == "aten::set_" ? boxed<set_empty>()
                            : as_is                ? boxed<run_as_is>()
                                                   : boxed<run_on_host>());
  }
}
