// What every kernel needs: types, a thread's position, and wide memory accesses.
//
// No system header is included, so clang, hipRTC and NVRTC all build this as it stands. The two
// run-time compilers declare many global names of their own, which the namespace hides.

#ifdef __AMDGCN__
#define DEVICE __attribute__((device, always_inline)) inline
#define INLINED __attribute__((always_inline))  // after a lambda's parameters
#define SHARED __attribute__((shared))
#define KERNEL(threads, ...) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#else
#define DEVICE __device__ __forceinline__
#define INLINED
#define SHARED __shared__
// A second argument asks for so few registers that this many workgroups fit. AMD's chips have more.
#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void
#endif

namespace inductor_rocm {

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

template <class To, class From> DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "the sizes differ");
  To to;
#ifdef __AMDGCN__
  __builtin_memcpy(&to, &from, sizeof(To));
#else
  memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

#ifdef __AMDGCN__

#ifdef __GFX9__
constexpr int WAVE = 64;
#else
constexpr int WAVE = 32;
#endif

DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int group_id() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int group_id_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE int group_id_z() { return __builtin_amdgcn_workgroup_id_z(); }

DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE uint16_t to_half_bits(float x) { return bit_cast<uint16_t>(_Float16(x)); }
DEVICE float from_half_bits(uint16_t bits) { return bit_cast<_Float16>(bits); }

#else

constexpr int WAVE = 32;

DEVICE int thread_id() { return threadIdx.x; }
DEVICE int group_id() { return blockIdx.x; }
DEVICE int group_id_y() { return blockIdx.y; }
DEVICE int group_id_z() { return blockIdx.z; }

DEVICE void barrier() { __syncthreads(); }

DEVICE uint16_t to_half_bits(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

DEVICE float from_half_bits(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

#endif

DEVICE uint16_t to_bfloat16_bits(float x) {
#if defined(__gfx950__)
  return bit_cast<uint16_t>(__bf16(x));
#elif !defined(__AMDGCN__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties go to even
#endif
}

// The 16-bit floats are for storage. Arithmetic is done in float.
struct half {
  uint16_t bits;
  half() = default;
  DEVICE explicit half(float x) : bits(to_half_bits(x)) {}
  DEVICE operator float() const { return from_half_bits(bits); }
};

struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  DEVICE explicit bfloat16(float x) : bits(to_bfloat16_bits(x)) {}
  DEVICE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

template <class T, int N> struct Vector {
  T lanes[N];
  DEVICE T& operator[](int i) { return lanes[i]; }
  DEVICE const T& operator[](int i) const { return lanes[i]; }
};

// Memory is moved as whole words, lest the compiler split an access into its elements.
template <int BYTES> struct Words { Words<BYTES / 2> halves[2]; };
template <> struct Words<1> { uint8_t word; };
template <> struct Words<2> { uint16_t word; };
template <> struct Words<4> { uint32_t word; };
#ifdef __AMDGCN__
typedef uint32_t uint2 __attribute__((ext_vector_type(2)));
typedef uint32_t uint4 __attribute__((ext_vector_type(4)));
#endif
template <> struct Words<8> { uint2 words; };
template <> struct Words<16> { uint4 words; };

// The address must be a multiple of the vector's size, or of 16 bytes if that is less.
template <int N, class T> DEVICE Vector<T, N> load(const T* address) {
  const Words<N * sizeof(T)> words = *reinterpret_cast<const Words<N * sizeof(T)>*>(address);
  return bit_cast<Vector<T, N>>(words);
}

template <int N, class T> DEVICE Vector<T, N> load_if(bool wanted, const T* address) {
  Words<N * sizeof(T)> words = {};
  if (wanted) words = *reinterpret_cast<const Words<N * sizeof(T)>*>(address);
  return bit_cast<Vector<T, N>>(words);
}

template <int N, class T> DEVICE void store(T* address, const Vector<T, N>& vector) {
  *reinterpret_cast<Words<N * sizeof(T)>*>(address) = bit_cast<Words<N * sizeof(T)>>(vector);
}

}  // namespace inductor_rocm
