// Assertions. One that fails prints its message and stops the kernel. SILENT_CHECKS is for a
// machine on which a kernel that can print cannot be launched.

#include "core.h"

namespace inductor_rocm {

#ifdef SILENT_CHECKS
DEVICE void fail(const char*, int) { __builtin_trap(); }
#elif defined(__AMDGCN__)
extern "C" __attribute__((device)) uint64_t __ockl_fprintf_stderr_begin();
extern "C" __attribute__((device)) uint64_t __ockl_fprintf_append_string_n(
    uint64_t stream, const char* text, uint64_t length, uint32_t is_last);

// Printing takes a thousand instructions, so all of a kernel's checks share one copy.
__attribute__((device, noinline, flatten, noreturn))
inline void fail(const char* text, int length) {
  __ockl_fprintf_append_string_n(__ockl_fprintf_stderr_begin(), text, length, true);
  __builtin_trap();
}
#else
DEVICE void fail(const char* message, int) { __assertfail(message, "HIP kernel", 0, "", 1); }
#endif

template <int LENGTH> DEVICE void check(bool holds, const char (&message)[LENGTH]) {
  if (__builtin_expect(!holds, false)) fail(message, LENGTH);
}

}  // namespace inductor_rocm
