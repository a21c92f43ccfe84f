// What the generated class `Weights` is made of: loads, bit fields, and small numbers.
//
// That class cuts a packed matrix into UNITS units down each of its COLUMNS. A unit has DEPTH values
// of K in WIDTH columns, and `fetch` loads it. Its weight (i, j) lies at `depth(i)` from the unit's
// first K, and is `(number * GAIN - BIAS - zero) * scale + offset`. The last three are the same for
// GROUP values of i in a row, if `is_grouped` says so: only an index in memory makes that uncertain.
// Kernels unroll over i and j, so every place of a bit is a constant.

#include "gemm/operand.h"
#include "math.h"

namespace inductor_rocm {

template <int BYTES, int ALIGNMENT> struct __attribute__((packed, aligned(ALIGNMENT))) Unaligned {
  Words<BYTES> words;
};

// Bytes FIRST to LENGTH of a run, in the widest loads that the chip allows at that address.
template <int FIRST, int LENGTH, int ALIGNMENT, class Pointer>
DEVICE void load_pieces(uint32_t* words, Pointer start) {
  if constexpr (FIRST < LENGTH) {
#ifdef __AMDGCN__
    constexpr int LEFT = LENGTH - FIRST;  // AMD's loads need no alignment
#else
    constexpr int LEFT = least(LENGTH - FIRST, ALIGNMENT);
#endif
    constexpr int BYTES = LEFT >= 16 ? 16 : LEFT >= 8 ? 8 : LEFT >= 4 ? 4 : LEFT >= 2 ? 2 : 1;
#ifdef __AMDGCN__
    const auto piece = ((const Unaligned<BYTES, least(BYTES, ALIGNMENT)>*)(start + FIRST))->words;
#else
    const auto piece = *(const Words<BYTES>*)(start + FIRST);
#endif
    if constexpr (BYTES >= 4) {
      const auto loaded = bit_cast<Vector<uint32_t, BYTES / 4>>(piece);
#pragma unroll
      for (int i = 0; i < BYTES / 4; ++i) words[FIRST / 4 + i] = loaded[i];
    } else {
      words[FIRST / 4] = (FIRST % 4 ? words[FIRST / 4] : 0) | uint32_t(piece.word) << FIRST % 4 * 8;
    }
    load_pieces<FIRST + BYTES, LENGTH, ALIGNMENT>(words, start);
  }
}

#ifndef __AMDGCN__
// NVIDIA's loads must be aligned. So load the words that the run touches, and shift them.
template <int LENGTH, int ALIGNMENT> DEVICE void load_shifted(uint32_t* words, const uint32_t* first, uint32_t skipped) {
  constexpr int COUNT = (LENGTH + 7 - ALIGNMENT) / 4;
  uint32_t held[COUNT + 1] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (4 * i < LENGTH || 4 * i < LENGTH + skipped) held[i] = first[i];
#pragma unroll
  for (int i = 0; i < (LENGTH + 3) / 4; ++i) words[i] = __funnelshift_r(held[i], held[i + 1], 8 * skipped);
}
#endif

// Load LENGTH bytes into `words`, each word shifted down by `shift` bits. `column` has the part of
// the address in which a lane's columns differ, so that they share the work on the rest.
template <int LENGTH, int ALIGNMENT, int COLUMN_ALIGNMENT, class Offset>
DEVICE void load_bytes(uint32_t* words, const uint8_t* column, Offset down, int start, int shift) {
#ifndef __AMDGCN__
  if constexpr (ALIGNMENT < 4 && LENGTH > 2 * ALIGNMENT) {
    const uint32_t skipped = (down + start + (COLUMN_ALIGNMENT < 4 ? uint64_t(column) : 0)) % 4;
    const uint8_t* first = COLUMN_ALIGNMENT < 4 ? column + down + start - skipped : column + Offset(down + start - skipped);
    load_shifted<LENGTH, ALIGNMENT>(words, (const uint32_t*)first, skipped);
  } else
#endif
  load_pieces<0, LENGTH, ALIGNMENT>(words, column + down + start);
#pragma unroll
  for (int i = 0; i < (LENGTH + 3) / 4; ++i) words[i] >>= shift;
}

// The word that has the bit `at`, from that bit on. It is one of the words that CHOICES has a bit for.
template <int CHOICES> DEVICE uint32_t word_from(const uint32_t* words, uint32_t at) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (CHOICES >> i & 1) word = CHOICES % (1 << i) == 0 || at >= 32 * i ? words[i] : word;
  return word >> at % 32;
}

DEVICE uint32_t low_bits(const uint32_t* words, int at, int width) {
  const uint32_t above = at % 32 + width > 32 ? words[at / 32 + 1] << (32 - at % 32) : 0;
  return (words[at / 32] >> at % 32 | above) & ~0u >> (32 - width);
}

template <int WIDTH> DEVICE auto bits(const uint32_t* words, int at) {
  if constexpr (WIDTH <= 32) return low_bits(words, at, WIDTH);
  else return uint64_t(low_bits(words, at + 32, 32)) << 32 | low_bits(words, at, 32);
}

// A field whose address depends on other fields, and so cannot be fetched with them. It is at the
// bit `at` of LENGTH bytes, once those are shifted down.
template <int WIDTH, int LENGTH, int ALIGNMENT> DEVICE auto read_bits(const uint8_t* start, uint32_t shift, int at) {
  uint32_t words[(LENGTH + 3) / 4];
  load_pieces<0, LENGTH, ALIGNMENT>(words, start);
  words[0] >>= shift;
  return bits<WIDTH>(words, at);
}

template <int BYTES> DEVICE void copy_table(uint8_t* table, const uint8_t* tensor, int threads) {
  for (int i = thread_id(); i < BYTES / 2; i += threads)
    ((uint16_t*)table)[i] = ((const uint16_t*)tensor)[i];
}

// Move the field at the bit `at` to bit DESTINATION of the byte that the bit `first` is in. The same
// mask and shift serve the fields in the word's other bytes, so the compiler does them once for all.
template <int WIDTH, int DESTINATION> DEVICE uint32_t in_byte(const uint32_t* words, int at, int first) {
  const int down = at % 32 - first % 32 / 8 * 8 - DESTINATION;
  const uint32_t moved = down >= 0 ? words[at / 32] >> down : words[at / 32] << -down;
  return moved & (((1u << WIDTH) - 1) << DESTINATION) * 0x01010101u;
}

// One byte of a word whose other bytes are wanted too.
struct Byte {
  uint32_t word;
  int index;

  DEVICE Byte(uint32_t word, int bit) : word(word), index(bit % 32 / 8) {}

  DEVICE uint32_t value() const {
    uint32_t whole = word;
    OPAQUE("+v", whole);  // or the compiler would shift and mask each byte by itself
    return whole >> 8 * index & 0xff;
  }
};

// Four bytes out of eight. Each nibble of `selector` numbers one, from the lowest of `low`.
DEVICE uint32_t permuted(uint32_t low, uint32_t high, uint32_t selector) {
#ifdef __AMDGCN__
  const uint32_t pairs = (selector & 0xff) | (selector & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (pairs & 0x000f000f) | (pairs & 0x00f000f0) << 4);
#else
  return __byte_perm(low, high, selector);
#endif
}

#ifdef __AMDGCN__
constexpr int BYTE_BIAS = 0;
DEVICE uint32_t in_register(uint32_t constant) { return constant; }
DEVICE float exact_float(Byte byte) { return byte.value(); }
DEVICE float biased_float(Byte byte) { return byte.value(); }
#else
// NVIDIA has no instruction that converts one byte of a word. It can put one into a mantissa.
constexpr int BYTE_BIAS = 128;

// An instruction has room for one constant. This keeps that for the selector.
DEVICE uint32_t in_register(uint32_t constant) { return constant | gridDim.z >> 16; }

DEVICE float exact_float(Byte byte) {
  return bit_cast<float>(permuted(byte.word, in_register(0x4b000000), 0x7440 | byte.index)) - 0x800000;
}
DEVICE float biased_float(Byte byte) {  // which is under 128
  return bit_cast<float>(permuted(byte.word, in_register(0x43000000), 0x7044 | byte.index << 8));
}
#endif

constexpr DEVICE bool is_half(const half*) { return true; }
constexpr DEVICE bool is_half(const void*) { return false; }

// Two small integers as 16-bit floats, each too large by `pair_bias`. They fill the mantissas.
template <class T> constexpr DEVICE int pair_bias() { return is_half((T*)nullptr) ? 1024 : 128; }

template <class T, bool SHARE_A_WORD> DEVICE uint32_t biased_pair(Byte low, Byte high) {
  const uint32_t tops = is_half((T*)nullptr) ? 0x64006400 : 0x43004300;
  if (SHARE_A_WORD) return permuted(low.word, in_register(tops), 0x5050 | high.index << 8 | low.index);
  return permuted(low.word, high.word, 0x400 | high.index << 8 | low.index) & 0x00ff00ff | tops;
}

// The fp16 number whose top byte this is.
DEVICE float from_top_byte(Byte byte) {
  uint32_t pair = permuted(byte.word, 0, byte.index % 2 ? 0x3414 : 0x2404);
  OPAQUE("+v", pair);
  return from_half_bits(pair >> byte.index / 2 * 16);
}

// With its bits at the bottom of fp16's exponent, a 4-bit float is this much too small.
constexpr int SHRUNK_E2M1 = 1 << 14;

DEVICE uint32_t e2m1_top_bytes(uint32_t codes) { return (codes << 1 | codes << 4) & 0x8e8e8e8e; }

#if defined(__gfx950__) && __has_builtin(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4)
#define CONVERTED(type, word, byte)                                          \
  (byte == 0   ? __builtin_amdgcn_cvt_scalef32_pk_##type##_fp4(word, 1.f, 0) \
   : byte == 1 ? __builtin_amdgcn_cvt_scalef32_pk_##type##_fp4(word, 1.f, 1) \
   : byte == 2 ? __builtin_amdgcn_cvt_scalef32_pk_##type##_fp4(word, 1.f, 2) \
               : __builtin_amdgcn_cvt_scalef32_pk_##type##_fp4(word, 1.f, 3))
constexpr int E2M1_GAIN = 1;
DEVICE float e2m1_in_word(const uint32_t* words, int at) {
  return CONVERTED(f32, words[at / 32], at % 32 / 8)[at % 8 / 4];
}
DEVICE float e2m1_in_byte(Byte byte) { return e2m1_in_word(&byte.word, 8 * byte.index); }
#undef CONVERTED
#else
constexpr int E2M1_GAIN = SHRUNK_E2M1;
DEVICE float e2m1_in_byte(Byte byte) {
  byte.word = e2m1_top_bytes(byte.word);
  return from_top_byte(byte);
}
DEVICE float e2m1_in_word(const uint32_t* words, int at) {
  return e2m1_in_byte(Byte(in_byte<4, 0>(words, at, at), at));
}
#endif

// Two 4-bit floats of one word. In fp16 they are shrunk.
template <class T> DEVICE uint32_t e2m1_pair(Byte low, Byte high) {
  if constexpr (is_half((T*)nullptr))
    return permuted(e2m1_top_bytes(low.word), 0, 0x0404 | high.index << 12 | low.index << 4);
#ifdef __AMDGCN__
  const uint32_t sizes = low.word & 0x07070707;  // each picks its two bytes from a table
  const uint32_t bottoms = __builtin_amdgcn_perm(0xc0804000, 0xc0800000, sizes);
  const uint32_t tops = __builtin_amdgcn_perm(0x40404040, 0x3f3f3f00, sizes) | low.word << 4 & 0x80808080;
  return permuted(bottoms, tops, 0x4040 | high.index * 0x1100 | low.index * 0x11);
#else
  uint32_t pair = permuted(low.word, 0, 0x4040 | high.index << 8 | low.index) * 0x1040 & 0x81c081c0;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7e807e80), "r"(0x80008000));  // by 2^126
  return pair;
#endif
}

enum class Fp8 { E4M3, E5M2, E4M3FNUZ, E5M2FNUZ };

template <Fp8 KIND> DEVICE float from_fp8(Byte byte) {
  constexpr bool IS_FNUZ = KIND == Fp8::E4M3FNUZ || KIND == Fp8::E5M2FNUZ;
  constexpr bool IS_E4M3 = KIND == Fp8::E4M3 || KIND == Fp8::E4M3FNUZ;
#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)
#ifdef __gfx942__
  constexpr bool IS_OWN = IS_FNUZ;
#else
  constexpr bool IS_OWN = !IS_FNUZ;
#endif
#define PAIR(type, high) __builtin_amdgcn_cvt_pk_f32_##type(byte.word, high)[byte.index % 2]
  if constexpr (IS_OWN && IS_E4M3) return byte.index / 2 ? PAIR(fp8, true) : PAIR(fp8, false);
  if constexpr (IS_OWN) return byte.index / 2 ? PAIR(bf8, true) : PAIR(bf8, false);
#undef PAIR
#elif !defined(__AMDGCN__) && __CUDA_ARCH__ >= 890
  if constexpr (KIND == Fp8::E4M3) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(byte.word >> byte.index / 2 * 16)));
    return from_half_bits(pair >> byte.index % 2 * 16);
  }
#endif
  if constexpr (KIND == Fp8::E5M2) return from_top_byte(byte);
  if constexpr (KIND == Fp8::E4M3) {  // two at a time, into fp16 with an exponent 8 too low
    const uint32_t bytes = (byte.index % 2 ? byte.word : byte.word << 8) & 0xff00ff00;
    const uint32_t sizes = bytes >> 1 & 0x3f803f80, is_nan = (sizes + 0x00800080) & 0x40004000;
    uint32_t pair = (bytes & 0x80008000) | sizes | is_nan;
    OPAQUE("+v", pair);
    return from_half_bits(pair >> byte.index / 2 * 16) * 256;
  }
  const uint32_t value = byte.value(), size = (value & 0x7f) << (IS_E4M3 ? 20 : 21);
  const float number = bit_cast<float>(value >> 7 << 31 | size) * (IS_E4M3 ? 0x1p119f : 0x1p111f);
  return value == 0x80 ? not_a_number() : number;
}

DEVICE uint32_t as_unsigned(int x) { return x; }
DEVICE uint64_t as_unsigned(int64_t x) { return x; }
template <class T> DEVICE T shifted_left(T x, T count) { return T(as_unsigned(x) << count); }

template <class T> DEVICE Chunk rounded(const float (&numbers)[CHUNK]) {
  Vector<uint32_t, CHUNK / 2> pairs;
#pragma unroll
  for (int i = 0; i < CHUNK / 2; ++i) {
    const float low = numbers[2 * i], high = numbers[2 * i + 1];
#if !defined(__AMDGCN__) && __CUDA_ARCH__ >= 800
    if constexpr (is_half((T*)nullptr)) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(high), "f"(low));
#else
    pairs[i] = T(low).bits | uint32_t(T(high).bits) << 16;
#endif
  }
  return bit_cast<Chunk>(pairs);
}

template <int BIAS, class W> DEVICE float zero_with(const W& weights, const typename W::Unit& unit, int i, int j) {
  return BIAS ? BIAS + weights.zero(unit, i, j) : weights.zero(unit, i, j);
}

// The weight (i, j), with the zero, the scale and the offset of the weight (group, j).
template <class W> DEVICE float weight(const W& weights, const typename W::Unit& unit, int i, int j, int group) {
  float number = weights.number(unit, i, j) * W::GAIN;
  if (W::HAS_ZERO || W::BIAS) number -= zero_with<W::BIAS>(weights, unit, group, j);
  if (W::HAS_OFFSET) return fma(number, weights.scale(unit, group, j), weights.offset(unit, group, j));
  return W::HAS_SCALE ? number * weights.scale(unit, group, j) : number;
}

// The weights at CHUNK depths from `first`, in column `j` of a unit.
template <class W>
DEVICE void decode(const W& weights, const typename W::Unit& unit, int first, int j, float (&numbers)[CHUNK]) {
  const int group = first / W::GROUP * W::GROUP;
  if (weights.is_grouped(unit, group, j)) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) numbers[i] = weight(weights, unit, first + i, j, group);
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) numbers[i] = weight(weights, unit, first + i, j, first + i);
  }
}

}  // namespace inductor_rocm
