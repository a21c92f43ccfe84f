// Scalar operations, with PyTorch's rules for NaN, rounding and overflow.

#include "core.h"

namespace inductor_rocm {

#ifdef __AMDGCN__
#define BUILTIN(name, suffix) __builtin_##name##suffix
#define LIBRARY(name, ocml, cuda, PARAMETERS, ...)                                   \
  extern "C" __attribute__((device)) float __ocml_##ocml##_f32(PARAMETERS(float));   \
  extern "C" __attribute__((device)) double __ocml_##ocml##_f64(PARAMETERS(double)); \
  DEVICE float name(PARAMETERS(float)) { return __ocml_##ocml##_f32(__VA_ARGS__); }  \
  DEVICE double name(PARAMETERS(double)) { return __ocml_##ocml##_f64(__VA_ARGS__); }
#else
#define BUILTIN(name, suffix) ::name##suffix
#define LIBRARY(name, ocml, cuda, PARAMETERS, ...)                        \
  DEVICE float name(PARAMETERS(float)) { return ::cuda##f(__VA_ARGS__); } \
  DEVICE double name(PARAMETERS(double)) { return ::cuda(__VA_ARGS__); }
#endif

#define ONE(T) T x
#define TWO(T) T x, T y
#define THREE(T) T x, T y, T z
#define SCALED(T) T x, int n
#define UNARY(name) LIBRARY(name, name, name, ONE, x)
#define BINARY(name) LIBRARY(name, name, name, TWO, x, y)
#define INSTRUCTION(name, PARAMETERS, ...)                                       \
  DEVICE float name(PARAMETERS(float)) { return BUILTIN(name, f)(__VA_ARGS__); } \
  DEVICE double name(PARAMETERS(double)) { return BUILTIN(name, )(__VA_ARGS__); }

UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(rsqrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
LIBRARY(library_erf, erf, erf, ONE, x) UNARY(erfc) UNARY(erfcx) UNARY(erfinv) UNARY(lgamma)
BINARY(atan2) BINARY(hypot) BINARY(nextafter) BINARY(fmod) BINARY(pow)
LIBRARY(ldexp, ldexp, ldexp, SCALED, x, n)
INSTRUCTION(fabs, ONE, x) INSTRUCTION(sqrt, ONE, x) INSTRUCTION(rint, ONE, x)
INSTRUCTION(floor, ONE, x) INSTRUCTION(ceil, ONE, x) INSTRUCTION(trunc, ONE, x)
INSTRUCTION(copysign, TWO, x, y) INSTRUCTION(fmax, TWO, x, y) INSTRUCTION(fma, THREE, x, y, z)

#undef BUILTIN
#undef LIBRARY
#undef ONE
#undef TWO
#undef THREE
#undef SCALED
#undef UNARY
#undef BINARY
#undef INSTRUCTION

// The chip's own 2^x, which flushes denormal results.
DEVICE float native_exp2(float x) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_exp2f(x);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

template <class... Rest> DEVICE float horner(float x, float highest, float next, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return fma(highest, x, next);
  else return horner(x, fma(highest, x, next), rest...);
}

// With the libraries' erf, a 16-bit GELU waits for arithmetic and not for memory. This one has no
// branch, and is within 2 ulp as theirs are. Both polynomials are minimax fits.
DEVICE float erf(float x) {
  const float a = fabs(x);
  const float excess = horner(x * x, -6.033667e-4f, 5.0013764e-3f, -2.6772043e-2f, 0.112819605f,
                              -0.37612507f, 0.12837915f);  // erf(x) / x - 1
  const float decay = horner(a, -1.4063085e-5f, 4.443596e-4f, -5.168499e-3f, 3.409937e-2f,
                             -0.15305716f, -0.91645604f, -1.6282647f);  // log2(erfc(a)) / a
  const float near = fma(excess, x, x), far = copysign(1.0f - native_exp2(decay * a), x);
  return a < 0.875f ? near : far;
}

DEVICE double erf(double x) { return library_erf(x); }

// GELU's factor, for 16-bit results. Added to 1, a small erf needs no polynomial of its own.
DEVICE float one_plus_erf(float x) {
  const float a = fabs(x);
  const float decay = horner(a, -3.024784e-5f, 3.2311492e-4f, -1.1010147e-3f, -1.3912612e-3f,
                             2.87716e-2f, -0.14870495f, -0.9183727f, -1.6279113f);
  const float erfc = native_exp2(decay * a);
  return x < 0 ? erfc : 2.0f - erfc;
}

// For 16-bit results: it is off by up to 1e-5 of its value. Squaring a root keeps the denormals.
DEVICE float quick_exp(float x) {
  const float root = native_exp2(x * 0.7213475f);  // log2(e) / 2
  return root * root;
}

DEVICE float infinity() { return bit_cast<float>(0x7f800000); }
DEVICE float not_a_number() { return bit_cast<float>(0x7fc00000); }

template <class T> DEVICE bool is_nan(T x) { return x != x; }
template <class T> DEVICE bool is_inf(T x) { return fabs(x) == infinity(); }
DEVICE bool sign_bit(float x) { return bit_cast<int>(x) < 0; }
DEVICE bool sign_bit(double x) { return bit_cast<int64_t>(x) < 0; }

// A NaN wins.
template <class T> DEVICE T maximum(T a, T b) { return a > b || is_nan(a) ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b || is_nan(a) ? a : b; }
#if !defined(__AMDGCN__) && __CUDA_ARCH__ >= 800
template <> DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// These evaluate all their arguments, so they make no branches. With `a && b ? x : v[i]`, LLVM 22's
// StructurizeCFG hoists `v[i]` out of its block, and then yields `x` where only `a` holds.
DEVICE bool both(bool a, bool b) { return a & b; }
DEVICE bool either(bool a, bool b) { return a | b; }
template <class A, class B> DEVICE auto where(bool holds, A a, B b) { return holds ? a : b; }

template <class T> DEVICE T sign(T x) { return T((x > T(0)) - (x < T(0))); }
template <class T> DEVICE T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }

// It has the divisor's sign, as in Python.
template <class T> DEVICE T float_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// C++ leaves signed overflow undefined, and tensors wrap round.
template <class T> DEVICE T wrapping_add(T a, T b) { return T(uint64_t(a) + uint64_t(b)); }
template <class T> DEVICE T wrapping_sub(T a, T b) { return T(uint64_t(a) - uint64_t(b)); }
template <class T> DEVICE T wrapping_mul(T a, T b) { return T(uint64_t(a) * uint64_t(b)); }
template <class T> DEVICE T wrapping_neg(T x) { return wrapping_sub(T(0), x); }
template <class T> DEVICE T wrapping_abs(T x) { return x < T(0) ? wrapping_neg(x) : x; }
template <class T> DEVICE bool is_minus_one(T x) { return T(-1) < T(0) && x == T(-1); }

// A masked element may divide by zero, so that must be defined too.
template <class T> DEVICE T trunc_div(T a, T b) {
  return b == T(0) ? T(0) : is_minus_one(b) ? wrapping_neg(a) : T(a / b);
}

template <class T> DEVICE T trunc_mod(T a, T b) {
  return b == T(0) || is_minus_one(b) ? T(0) : T(a % b);
}

template <class T> DEVICE bool rounds_up(T a, T b) {
  return trunc_mod(a, b) != T(0) && (a < T(0)) != (b < T(0));
}

template <class T> DEVICE T floor_div(T a, T b) { return T(trunc_div(a, b) - rounds_up(a, b)); }
template <class T> DEVICE T floor_mod(T a, T b) { return T(trunc_mod(a, b) + rounds_up(a, b) * b); }

template <class T> DEVICE T shift_left(T x, T n) {
  return uint64_t(n) < 8 * sizeof(T) ? T(uint64_t(x) << n) : T(0);
}

template <class T> DEVICE T shift_right(T x, T n) {
  return uint64_t(n) < 8 * sizeof(T) ? T(x >> n) : T(x < T(0) ? -1 : 0);
}

template <class T> DEVICE T integer_pow(T base, T exponent) {
  if (exponent < T(0)) return is_minus_one(base) ? T(exponent & 1 ? -1 : 1) : T(base == T(1));
  T result = 1;
  for (; exponent; exponent >>= 1, base = wrapping_mul(base, base))
    if (exponent & 1) result = wrapping_mul(result, base);
  return result;
}

}  // namespace inductor_rocm
