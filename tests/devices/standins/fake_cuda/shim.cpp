// Tells a CPU build of torch that it has two GPUs, and allocates their memory. kernels.py registers the operators.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>

// In bytes. Python reads them through ctypes.
std::atomic<int64_t> fake_cuda_allocated, fake_cuda_peak;

namespace at {

// Both GPUs are one device to torch: a tensor that is sent to cuda:1 arrives on cuda:0.
const Device gpu(kCUDA, 0);

struct Guard : c10::impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return gpu; }
  Device exchangeDevice(Device) const override { return gpu; }

  // Every kernel has finished when it returns, so there is one stream and no event is ever pending.
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Pages of a large block exist only once they are written, so a dry run can hold more than this machine has.
struct Block {
  static constexpr size_t large = 1 << 24;
  size_t size;
  void* data;

  explicit Block(size_t bytes) : size(bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    data = size < large ? malloc(size + 1) : mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    TORCH_CHECK(data && data != MAP_FAILED, "the host cannot map ", size, " bytes for the stand-in");
    fake_cuda_peak = std::max(fake_cuda_peak.load(), fake_cuda_allocated += size);
  }

  ~Block() {
    fake_cuda_allocated -= size;
    size < large ? free(data) : void(munmap(data, size));
  }
};

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    auto block = new Block(bytes);
    return {block->data, block, [](void* context) { delete static_cast<Block*>(context); }, gpu};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;
REGISTER_ALLOCATOR(kCUDA, &memory)

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isPinnedPtr(const void*) const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 2; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

namespace stand_in {
using std::optional;
const DispatchKeySet keys(DispatchKey::CUDA);

Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>,
             optional<MemoryFormat> format) {
  return detail::empty_generic(size, &memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device>, optional<bool>) {
  return detail::empty_strided_generic(size, stride, &memory, keys, c10::dtype_or_default(dtype));
}
}  // namespace stand_in

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", stand_in::empty);
  library.impl("empty_strided", stand_in::empty_strided);
}

}  // namespace at
