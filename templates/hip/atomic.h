// Atomic addition in global memory, for every type.

#include "core.h"

namespace inductor_rocm {

#ifdef __AMDGCN__

template <class T> DEVICE void native_add(T* address, T x) {
  __hip_atomic_fetch_add(address, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE uint32_t compare_and_swap(uint32_t* address, uint32_t expected, uint32_t desired) {
  __hip_atomic_compare_exchange_strong(
      address, &expected, desired, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
  return expected;
}

#else

template <class T> DEVICE void native_add(T* address, T x) { atomicAdd(address, x); }

DEVICE uint32_t compare_and_swap(uint32_t* address, uint32_t expected, uint32_t desired) {
  return atomicCAS(address, expected, desired);
}

#endif

template <class T> DEVICE void atomic_add(T* address, T x) {
  if constexpr (sizeof(T) >= 4) {
    native_add(address, x);
  } else {  // replace the word that the element lies in
    const int byte = reinterpret_cast<uint64_t>(address) % 4, shift = 8 * byte;
    uint32_t* word = reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(address) - byte);
    using Bits = decltype(Words<sizeof(T)>::word);
    uint32_t expected, found = *word;
    do {
      expected = found;
      const Bits before = expected >> shift, after = bit_cast<Bits>(T(bit_cast<T>(before) + x));
      found = compare_and_swap(word, expected, expected ^ uint32_t(before ^ after) << shift);
    } while (found != expected);
  }
}

DEVICE void atomic_add(int64_t* address, int64_t x) {
  native_add(reinterpret_cast<uint64_t*>(address), uint64_t(x));
}

}  // namespace inductor_rocm
