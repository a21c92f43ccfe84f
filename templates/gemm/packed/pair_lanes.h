// As `VectorLanes`, but two 16-bit numbers at a time, which takes about half the instructions.
//
// `pair(unit, i, j)` has the numbers at depths i and i + PARTNER. They are exact in 16 bits, the
// products are summed in fp32, and the scale is still applied once for each group. Weights that turn
// out not to share a scale are taken one at a time.

#include "gemm/packed/streamed.h"

namespace inductor_rocm {

// The dot products of each lane's own pairs in two columns, with ROWS rows.
#ifdef __AMDGCN__

template <class T, int ROWS, int LANES_N> struct PairDots {
  static constexpr int ACROSS = LANES_N, OWN_ROWS = ROWS;
  static constexpr bool IN_STEP = false;

  float dots[ROWS][2] = {};

  DEVICE static int across() { return thread_id() % ACROSS; }
  DEVICE static int down() { return thread_id() / ACROSS; }
  DEVICE static int own_row(int i) { return i; }
  DEVICE static bool in_lanes_that_share(bool holds) { return holds; }

  DEVICE static float dot(uint32_t x, uint32_t y, float sum) {
    typedef _Float16 Halves __attribute__((ext_vector_type(2)));
    typedef short Shorts __attribute__((ext_vector_type(2)));
    if constexpr (is_half((T*)nullptr))
      return __builtin_amdgcn_fdot2(bit_cast<Halves>(x), bit_cast<Halves>(y), sum, false);
#if defined(__GFX11__) || defined(__GFX12__) || defined(__gfx950__)
    else return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Shorts>(x), bit_cast<Shorts>(y), sum, false);
#endif
  }

  DEVICE void add(const uint32_t (&x)[OWN_ROWS][2], const uint32_t (&pairs)[2][2]) {
#pragma unroll
    for (int at = 0; at < 4 * ROWS; ++at) {
      const int n = at % 2, i = at / 2 % 2, m = at / 4;
      dots[m][n] = dot(x[m][i], pairs[n][i], dots[m][n]);
      if (i) settle(dots[m][n]);
    }
  }

  DEVICE float at(int m, int n) const { return dots[m][n]; }

  template <int COUNT, class Keep> DEVICE static void sum_over_k(float (&sums)[COUNT], const Keep& keep) {
    sum_over_lanes<ACROSS, COUNT>(sums, 0, keep);
  }
};

#else

// NVIDIA has no such instruction, so a matrix instruction stands in for it. Four lanes hold the
// depths of one column. Each gets its own two rows of the result by leaving the others' at zero.
template <class T, int ROWS, int> struct PairDots {
  static constexpr int ACROSS = 8, OWN_ROWS = (ROWS + 1) / 2;
  static constexpr bool IN_STEP = true;

  float dots[OWN_ROWS][4] = {};

  DEVICE static int across() { return thread_id() % WAVE / 4; }
  DEVICE static int down() { return thread_id() / WAVE * 4 + thread_id() % 4; }
  DEVICE static int own_row(int i) { return across() / 2 == down() % 4 ? 2 * i + across() % 2 : ROWS; }
  DEVICE static bool in_lanes_that_share(bool holds) { return __all_sync(~0u, holds); }

  DEVICE void add(const uint32_t (&x)[OWN_ROWS][2], const uint32_t (&pairs)[2][2]) {
#pragma unroll
    for (int i = 0; i < OWN_ROWS; ++i)
      multiply_add<T>(dots[i], {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, x[i]);
  }

  DEVICE float at(int m, int n) const { return dots[m / 2][2 * n + m % 2]; }

  template <int COUNT, class Keep> DEVICE static void sum_over_k(float (&sums)[COUNT], const Keep& keep) {
    sum_over_lanes<1, COUNT, 4>(sums, 0, keep);
  }
};

#endif

template <class Config, class A, class W> struct PairLanes : VectorLanes<Config, A, W> {
  using Singles = VectorLanes<Config, A, W>;
  using Singles::sums;
  using T = typename A::T;
  using Dots = PairDots<T, Config::BLOCK_M, Config::LANES_N>;
  static constexpr int ROWS = Config::BLOCK_M, ACROSS = Dots::ACROSS, COLUMNS = Config::BLOCK_N / ACROSS;
  static constexpr bool IN_STEP = Dots::IN_STEP, CANCELS = W::HAS_ZERO || W::HAS_OFFSET || W::PAIR_BIAS;

  DEVICE static int across() { return Dots::across(); }
  DEVICE static int down() { return Dots::down(); }

  // The first depth of a chunk's pair with that number.
  DEVICE static int lower(int pair) { return pair / W::PARTNER * 2 * W::PARTNER + pair % W::PARTNER; }

  DEVICE static uint32_t pair_of(const Vector<uint32_t, CHUNK / 2>& chunk, int pair) {
    const int i = lower(pair);
    if (W::PARTNER == 1) return chunk[pair];
    return permuted(chunk[i / 2], chunk[(i + W::PARTNER) / 2], i % 2 ? 0x7632 : 0x5410);
  }

  DEVICE void add(const A& a, typename A::Index first_m, const W& weights, const typename W::Unit* units, bool is_inside) {
    const uint32_t ones = is_half((T*)nullptr) ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
    for (int group = 0; group < W::DEPTH; group += W::GROUP) {
      if (!W::IS_ALWAYS_GROUPED && !Dots::in_lanes_that_share(Singles::is_grouped(weights, units, group))) {
        if (is_inside) Singles::template add<false>(a, first_m, weights, units, group);
        continue;
      }
      Dots dots[COLUMNS / 2], totals;
#pragma unroll
      for (int first = group; first < group + W::GROUP; first += CHUNK) {
        Vector<uint32_t, CHUNK / 2> chunks[Dots::OWN_ROWS] = {};
#pragma unroll
        for (int i = 0; i < Dots::OWN_ROWS; ++i) {
          if (const int m = Dots::own_row(i); m < ROWS && (is_inside || !IN_STEP))
            chunks[i] = bit_cast<Vector<uint32_t, CHUNK / 2>>(chunk_of(a, first_m + m, units[0].k, W::depth(first)));
        }
#pragma unroll
        for (int pair = 0; pair < CHUNK / 2; pair += 2) {
          uint32_t x[Dots::OWN_ROWS][2];
#pragma unroll
          for (int i = 0; i < 2 * Dots::OWN_ROWS; ++i) x[i / 2][i % 2] = pair_of(chunks[i / 2], pair + i % 2);
          if (CANCELS) totals.add(x, {{ones, ones}, {ones, ones}});
#pragma unroll
          for (int n = 0; n < COLUMNS; n += 2) {
            uint32_t pairs[2][2];
#pragma unroll
            for (int at = 0; at < 4; ++at) {
              const int own = n + at / 2, i = first + lower(pair + at % 2);
              pairs[at / 2][at % 2] = weights.pair(units[own / W::WIDTH], i, own % W::WIDTH);
            }
            dots[n / 2].add(x, pairs);
          }
        }
      }
#pragma unroll
      for (int at = 0; at < ROWS * COLUMNS; ++at) {
        const int m = at % ROWS, n = at / ROWS;
        const float dot = dots[n / 2].at(m, n % 2) * W::PAIR_GAIN;
        add_group<W::PAIR_BIAS>(sums[m * COLUMNS + n], dot, totals.at(m, 0), weights, units[n / W::WIDTH], group, n % W::WIDTH);
      }
    }
  }

  template <class Keep> DEVICE void hand_over(const Keep& keep) {
    Dots::sum_over_k(sums, [&](int i, float total) INLINED {
      if (i < ROWS * COLUMNS) keep(i / COLUMNS, across() * COLUMNS + i % COLUMNS, total);
    });
  }
};

}  // namespace inductor_rocm
