// libamdhip64. Memory and the last error are kept here, since they are used while Python is not
// running. Every other call goes to `device.py`.

#define __HIP_PLATFORM_AMD__
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace {

thread_local hipError_t last_error = hipSuccess;

// As in ROCm 7, a later success leaves an error set.
hipError_t noted(int status) {
  if (status != hipSuccess && status != hipErrorNotReady) last_error = hipError_t(status);
  return hipError_t(status);
}

std::mutex ledger_lock;
auto& ledger = *new std::map<char*, size_t>;  // tensors outlive the static destructors

}  // namespace

extern "C" {

struct {
  size_t total = -1, used, peak, refusals;
  size_t hidden;  // reported as free, but taken by another process before we ask for it
  size_t holds;   // while it is not 0 nothing is freed, as a captured graph may use it
} standin_memory;
int (*standin_handler)(const char* function, const uint64_t* arguments);

hipError_t hipMalloc(void** address, size_t size) {
  std::lock_guard<std::mutex> guard(ledger_lock);
  auto& memory = standin_memory;
  size = (size + 3) / 4 * 4;  // an atomic on a narrow element swaps its whole word
  if (memory.used + memory.hidden + size > memory.total || posix_memalign(address, 256, size)) {
    ++memory.refusals;
    return noted(hipErrorOutOfMemory);
  }
  ledger[static_cast<char*>(*address)] = size;
  memory.peak = std::max(memory.peak, memory.used += size);
  return hipSuccess;
}

hipError_t hipFree(void* address) {
  std::lock_guard<std::mutex> guard(ledger_lock);
  const auto block = ledger.find(static_cast<char*>(address));
  if (block == ledger.end()) return noted(address ? hipErrorInvalidValue : hipSuccess);
  if (standin_memory.holds) return hipSuccess;
  standin_memory.used -= block->second;
  ledger.erase(block);
  free(address);
  return hipSuccess;
}

// The size of the allocation that holds `address`, or 0. It sets no error.
size_t standin_allocation(char* address, char** base) {
  std::lock_guard<std::mutex> guard(ledger_lock);
  auto block = ledger.upper_bound(address);
  if (block == ledger.begin()) return 0;
  --block;
  *base = block->first;
  return address < block->first + block->second ? block->second : 0;
}

hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute, hipDeviceptr_t address) {
  char* base;
  *static_cast<void**>(value) = address;
  const bool is_known = !address || standin_allocation(static_cast<char*>(address), &base);
  return noted(is_known ? hipSuccess : hipErrorInvalidValue);
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipDriverGetVersion(int* version) {
  *version = 70200000;
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }

const char* hipGetErrorString(hipError_t status) {
  switch (status) {
    case hipErrorInvalidValue: return "invalid argument";
    case hipErrorOutOfMemory: return "out of memory";
    case hipErrorInvalidConfiguration: return "invalid configuration argument";
    case hipErrorInvalidDevice: return "invalid device ordinal";
    case hipErrorNoBinaryForGpu: return "no kernel image is available for execution on the device";
    case hipErrorIllegalState: return "the operation cannot be performed in the present state";
    case hipErrorLaunchFailure: return "unspecified launch failure";
    case hipErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "unknown error";
  }
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  *properties = {};
  const uint64_t fields[] = {
      uint64_t(device), uint64_t(properties->gcnArchName), uint64_t(&properties->warpSize),
      uint64_t(&properties->multiProcessorCount), uint64_t(&properties->sharedMemPerBlock)};
  properties->regsPerBlock = 65536;
  properties->maxThreadsPerMultiProcessor = 2048;
  return noted(standin_handler("hipGetDeviceProperties", fields));
}

hipError_t hipGetProcAddress(const char* name, void** function, int, uint64_t,
                             hipDriverProcAddressQueryResult*) {
  Dl_info self;
  dladdr(&standin_memory, &self);
  *function = strcmp(name, "hipGetDeviceProperties")  // which is a macro for a versioned name
                  ? dlsym(dlopen(self.dli_fname, RTLD_LAZY), name)
                  : reinterpret_cast<void*>(hipGetDeviceProperties);
  return *function ? hipSuccess : hipErrorNotFound;
}

// These take only integers and pointers, each of which has a register or a stack slot to itself.
using Word = uint64_t;
#define WORDS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j
#define FORWARD(name)                                        \
  hipError_t forward_##name(WORDS) asm(#name);               \
  hipError_t forward_##name(WORDS) {                         \
    const Word arguments[] = {a, b, c, d, e, f, g, h, i, j}; \
    return noted(standin_handler(#name, arguments));         \
  }

FORWARD(hipDeviceGetAttribute)
FORWARD(hipEventElapsedTime)
FORWARD(hipEventQuery)
FORWARD(hipEventRecord)
FORWARD(hipFuncGetAttribute)
FORWARD(hipGraphLaunch)
FORWARD(hipMemGetInfo)
FORWARD(hipModuleGetFunction)
FORWARD(hipModuleLaunchCooperativeKernel)
FORWARD(hipModuleLaunchKernel)
FORWARD(hipModuleLoadData)
FORWARD(hipModuleLoadDataEx)
FORWARD(hipSetDevice)
FORWARD(hipStreamBeginCapture)
FORWARD(hipStreamEndCapture)
FORWARD(hipStreamSynchronize)
FORWARD(hipThreadExchangeStreamCaptureMode)
}
