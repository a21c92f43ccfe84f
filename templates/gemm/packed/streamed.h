// A matmul of a few rows with packed weights. They go from memory straight to the lanes, once.
//
// The threads of a workgroup share out the units of BLOCK_N columns. A `Lanes` class says which
// lane takes which, and multiplies: `VectorLanes` here, `PairLanes` or `MatrixLanes`.

#include "gemm/few_rows.h"
#include "gemm/packed/decoding.h"

namespace inductor_rocm {

template <class A, class Index> DEVICE auto address_in(const A& a, Index row, int k, int further) {
  using Offset = typename ByteOffset<Index>::type;
  return a.data + Offset(row * a.row_stride + k * a.k_stride) + further * a.k_stride;
}

template <class A> DEVICE auto chunk_of(const A& a, typename A::Index row, int k, int further) {
  constexpr int WIDTH = A::ALONG_K ? A::WIDTH : 1;
  const auto* start = address_in(a, least(row, a.rows - 1), k, further);
  Vector<Vector<typename A::T, WIDTH>, CHUNK / WIDTH> pieces;
#pragma unroll
  for (int i = 0; i < CHUNK / WIDTH; ++i) pieces[i] = load<WIDTH>(start + i * WIDTH * a.k_stride);
  return bit_cast<Vector<typename A::T, CHUNK>>(pieces);
}

#ifndef __AMDGCN__
// NVIDIA's instruction for a 16 x 16 matrix times a 16 x 8 one.
template <class T> DEVICE void multiply_add(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define MULTIPLY(type)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_half((T*)nullptr)) MULTIPLY("f16");
  else MULTIPLY("bf16");
#undef MULTIPLY
}
#endif

// Have a sum computed by now. AMD's compiler would decode every weight first, and spill them.
DEVICE void settle(float& sum) {
#ifdef __AMDGCN__
  asm volatile("" : "+v"(sum));
#endif
}

// Add a group of weights to `sum`, given the dot product of A with their numbers, and A's total.
template <int BIAS, class W>
DEVICE void add_group(float& sum, float dot, float total, const W& weights, const typename W::Unit& unit, int i, int j) {
  if (W::HAS_ZERO || BIAS) dot = fma(-zero_with<BIAS>(weights, unit, i, j), total, dot);
  sum = W::HAS_SCALE ? fma(weights.scale(unit, i, j), dot, sum) : sum + dot;
  if (W::HAS_OFFSET) sum = fma(weights.offset(unit, i, j), total, sum);
}

// Each lane sums its numbers times A in fp32, and applies a zero and a scale once for each group.
template <class Config, class A, class W> struct VectorLanes {
  static constexpr int ROWS = Config::BLOCK_M, ACROSS = Config::LANES_N;
  static constexpr int COLUMNS = Config::BLOCK_N / ACROSS;
  static constexpr bool IN_STEP = false;  // a lane may leave the loop before the others
  static constexpr bool CANCELS = W::HAS_ZERO || W::HAS_OFFSET || W::BIAS;

  float sums[ROWS * COLUMNS] = {};

  DEVICE static int across() { return thread_id() % ACROSS; }
  DEVICE static int down() { return thread_id() / ACROSS; }

  DEVICE static bool is_grouped(const W& weights, const typename W::Unit* units, int group) {
    bool holds = true;
#pragma unroll
    for (int n = 0; n < COLUMNS; ++n) holds &= weights.is_grouped(units[n / W::WIDTH], group, n % W::WIDTH);
    return holds;
  }

  DEVICE void add(const A& a, typename A::Index first_m, const W& weights, const typename W::Unit* units, bool) {
#pragma unroll
    for (int group = 0; group < W::DEPTH; group += W::GROUP) {
      if (is_grouped(weights, units, group)) add<true>(a, first_m, weights, units, group);
      else add<false>(a, first_m, weights, units, group);
    }
  }

  template <bool IS_GROUPED>
  DEVICE void add(const A& a, typename A::Index first_m, const W& weights, const typename W::Unit* units, int group) {
    float dots[ROWS * COLUMNS], totals[ROWS];
#pragma unroll
    for (int first = group; first < group + W::GROUP; first += CHUNK) {
      Vector<typename A::T, CHUNK> chunks[ROWS];
#pragma unroll
      for (int m = 0; m < ROWS; ++m) chunks[m] = chunk_of(a, first_m + m, units[0].k, W::depth(first));
#pragma unroll
      for (int at = 0; at < CHUNK * ROWS * COLUMNS; ++at) {
        const int m = at % ROWS, n = at / ROWS % COLUMNS, i = first + at / ROWS / COLUMNS, j = n % W::WIDTH;
        const auto& unit = units[n / W::WIDTH];
        const float x = chunks[m][i - first];
        const float number = IS_GROUPED ? weights.number(unit, i, j) : weight(weights, unit, i, j, i);
        float& dot = dots[m * COLUMNS + n];
        dot = i == group ? x * number : fma(x, number, dot);
        if (n == 0) totals[m] = i == group ? x : totals[m] + x;
        if (i % 4 == 3) settle(dot);
      }
    }
#pragma unroll
    for (int at = 0; at < ROWS * COLUMNS; ++at) {
      const int m = at / COLUMNS, n = at % COLUMNS;
      if (!IS_GROUPED) sums[at] += dots[at];
      else add_group<W::BIAS>(sums[at], dots[at] * W::GAIN, totals[m], weights, units[n / W::WIDTH], group, n % W::WIDTH);
    }
  }

  // Call `keep(m, n, sum)` once in this wave for each element of the workgroup's tile.
  template <class Keep> DEVICE void hand_over(const Keep& keep) {
    sum_over_lanes<ACROSS, ROWS * COLUMNS>(sums, 0, [&](int i, float total) INLINED {
      if (i < ROWS * COLUMNS) keep(i / COLUMNS, across() * COLUMNS + i % COLUMNS, total);
    });
  }
};

// One output over some units, weight by weight. The lanes' sums cancel each other, so an infinite or
// huge element of A can spoil them where the output has a value.
template <class A, class W>
DEVICE float plain_sum(const A& a, const W& weights, typename A::Index m, int n, int first, int end) {
  float sum = 0;
#pragma unroll
  for (int j = 0; j < W::WIDTH; ++j) {
#pragma unroll 1
    for (int number = j == n % W::WIDTH ? first : end; number < end; ++number) {
      const auto unit = weights.fetch(W::first_k(number), n - j);
#pragma unroll
      for (int start = 0; start < W::DEPTH; start += CHUNK) {
        asm volatile("// rare" ::: "memory");  // one chunk at a time takes the fewest registers
        const auto chunk = chunk_of(a, m, unit.k, W::depth(start));
#pragma unroll
        for (int i = start; i < start + CHUNK; ++i)
          sum = fma(float(chunk[i - start]), weight(weights, unit, i, j, W::IS_ALWAYS_GROUPED ? start : i), sum);
      }
    }
  }
  return sum;
}

// The work of WAVES waves on one tile of `a @ weights`, over the slice of K with that number.
// `Config` has BLOCK_M, BLOCK_N, LANES_N, WAVES, SPLIT_K, and STAGES, which is 2 if units are fetched
// a step before their use.
template <template <class, class, class> class Lanes_, class Config, class A, class W> struct Stream {
  using Lanes = Lanes_<Config, A, W>;
  static constexpr int BLOCK_N = Config::BLOCK_N;
  static constexpr int COUNT = Lanes::COLUMNS / W::WIDTH, STEP = Config::WAVES * WAVE / Lanes::ACROSS;
  static constexpr int SHARE = (W::UNITS - 1) / Config::SPLIT_K + 1, STEPS = (SHARE - 1) / STEP + 1;
  static constexpr bool IS_EVEN = W::UNITS == Config::SPLIT_K * STEPS * STEP;
  using Units = Vector<typename W::Unit, COUNT>;

  const W& weights;
  int first_n, slice;

  DEVICE int begin() const { return slice * SHARE; }
  DEVICE int end() const { return least((slice + 1) * SHARE, int(W::UNITS)); }
  DEVICE int own_first() const { return begin() + uint32_t(Lanes::down()) % STEP; }

  // Columns and units past the edge become copies of the last, so that loads need no guard.
  DEVICE Units fetch(int number) const {
    const int k = W::first_k(IS_EVEN ? number : least(number, end() - 1));
    Units units;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int n = first_n + Lanes::across() * Lanes::COLUMNS + i * W::WIDTH;
      units[i] = weights.fetch(k, W::COLUMNS % BLOCK_N ? least(n, W::COLUMNS - W::WIDTH) : n);
    }
    return units;
  }

  // Go on from the units of the first step, and write this wave's sums.
  DEVICE void sum(const A& a, typename A::Index first_m, Units units, float* sums) const {
    Lanes lanes;
    int number = own_first();
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, number += STEP) {
      const Units arrived = units;
      const bool is_inside = IS_EVEN || number < end();
      if (Config::STAGES == 2 && step + 1 < STEPS) units = fetch(number + STEP);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) weights.validate(arrived[i]);
      if (Lanes::IN_STEP || is_inside) lanes.add(a, first_m, weights, arrived.lanes, is_inside);
      if (Config::STAGES == 1 && step + 1 < STEPS) units = fetch(number + STEP);
    }
    lanes.hand_over([&](int m, int n, float sum) INLINED { sums[m * BLOCK_N + n] = sum; });
  }
};

// Call `finish(m, n, sums)` with each WIDTH neighbours of this workgroup's tile.
template <template <class, class, class> class Lanes_, class Config, int WIDTH, class A, class W, class Finish>
DEVICE void streamed_matmul(
    const A& a, const W& weights, typename A::Index first_m, int first_n, int slice,
    float (&by_wave)[Config::WAVES][Config::BLOCK_M * Config::BLOCK_N], const Finish& finish) {
  using Lanes = Lanes_<Config, A, W>;
  constexpr int BLOCK_N = Config::BLOCK_N;
  const Stream<Lanes_, Config, A, W> stream = {weights, first_n, slice};
  const auto units = stream.fetch(stream.own_first());
  weights.fill_tables(Config::WAVES * WAVE);
  stream.sum(a, first_m, units, by_wave[thread_id() / WAVE]);
  finish_by_wave<BLOCK_N, WIDTH>(by_wave, [&](int m, int n, Vector<float, WIDTH> totals) INLINED {
    if (m >= a.rows - first_m || n >= W::COLUMNS - first_n) return;
    bool is_finite = true;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) is_finite &= totals[i] - totals[i] == 0;
    if (Lanes::CANCELS && __builtin_expect(!is_finite, 0)) {
#pragma unroll 1
      for (int i = 0; i < WIDTH; ++i) {
        const float sum = plain_sum(a, weights, first_m + m, first_n + n + i, stream.begin(), stream.end());
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) totals[j] = j == i ? sum : totals[j];
      }
    }
    finish(first_m + m, first_n + n, totals);
  });
}

}  // namespace inductor_rocm
