// Random numbers from Philox 4x32-10, the counter-based generator of Salmon et al.

#include "math.h"

namespace inductor_rocm {

DEVICE Vector<uint32_t, 4> philox(uint64_t seed, uint64_t counter) {
  Vector<uint32_t, 4> c = {{uint32_t(counter), uint32_t(counter >> 32), 0, 0}};
  uint32_t key0 = seed, key1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const uint64_t a = 0xd2511f53ull * c[0], b = 0xcd9e8d57ull * c[2];
    c = {{uint32_t(b >> 32) ^ c[1] ^ key0, uint32_t(b),
          uint32_t(a >> 32) ^ c[3] ^ key1, uint32_t(a)}};
  }
  return c;
}

// In [0, 1). The scale is the float below 2^-31, since the integer may round up to 2^31.
DEVICE float to_uniform(int bits) { return float(bits < 0 ? ~bits : bits) * 0x1.fffffep-32f; }

// Four neighbours share a counter.
template <class Index> DEVICE uint64_t counter_at(Index position) {
  return sizeof(Index) > 4 ? position >> 2 : uint32_t(position) >> 2;
}

template <class Index> DEVICE float random_uniform(int64_t seed, Index position) {
  const Vector<uint32_t, 4> words = philox(seed, counter_at(position));
  const uint32_t even = position & 2 ? words[2] : words[0];
  const uint32_t odd = position & 2 ? words[3] : words[1];
  return to_uniform(position & 1 ? odd : even);
}

// The same numbers, for N positions from `first`. Both are multiples of four.
template <int N, class Index> DEVICE Vector<float, N> random_uniform(int64_t seed, Index first) {
  Vector<float, N> numbers;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const Vector<uint32_t, 4> words = philox(seed, counter_at(first + i));
#pragma unroll
    for (int j = 0; j < 4; ++j) numbers[i + j] = to_uniform(words[j]);
  }
  return numbers;
}

DEVICE float random_normal(int64_t seed, uint64_t position) {
  const Vector<uint32_t, 4> words = philox(seed, position);
  const float radius = sqrt(-2.0f * log(fmax(to_uniform(words[0]), 1e-7f)));
  return radius * cos(6.2831855f * to_uniform(words[1]));
}

DEVICE int64_t random_integer(int64_t seed, uint64_t position, int64_t low, int64_t high) {
  const Vector<uint32_t, 4> words = philox(seed, position);
  return low + (words[0] | uint64_t(words[1]) << 32) % (uint64_t(high) - uint64_t(low));
}

}  // namespace inductor_rocm
