// Assertions. One that fails prints its message and stops the kernel.

#include "core.h"

namespace inductor_rocm {

#ifdef __AMDGCN__
extern "C" __attribute__((device)) unsigned long __ockl_fprintf_stderr_begin();
extern "C" __attribute__((device)) unsigned long __ockl_fprintf_append_string_n(
    unsigned long stream, const char* text, unsigned long length, uint32_t is_last);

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
