// libtorch_hip. It takes PyTorch's CPU tensors from hipMalloc, so that they count against the
// card's memory and the emulator knows their bounds.

#include <c10/core/CPUAllocator.h>

extern "C" int hipMalloc(void** address, size_t size);
extern "C" int hipFree(void* address);
extern "C" int hipGetLastError();

namespace {

struct HipAllocator : c10::Allocator {
  static void release(void* address) { hipFree(address); }

  c10::DataPtr allocate(size_t size) override {
    void* address = nullptr;
    if (size && hipMalloc(&address, size)) {
      hipGetLastError();
      TORCH_CHECK_WITH(OutOfMemoryError, false, "HIP out of memory. Tried to allocate ", size);
    }
    return {address, address, release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

extern "C" void standin_take_allocations() { c10::SetCPUAllocator(new HipAllocator, 1); }
