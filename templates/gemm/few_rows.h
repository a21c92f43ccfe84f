// A matmul with at most 8 rows, for any chip. It streams B once, from memory straight to the lanes.

#include "gemm/operand.h"
#include "reduce.h"

namespace inductor_rocm {

// Add up each of the first COUNT sums over the lanes that differ in a bit from MASK up to END.
// Each round a lane hands its partner half of its sums, so this takes COUNT exchanges in all, and
// not COUNT for each round. Then `keep(i, total)` is called once for each i, by one of the lanes.
template <int MASK, int COUNT, int END = WAVE, int N, class Keep>
DEVICE void sum_over_lanes(float (&sums)[N], int first, const Keep& keep) {
  if constexpr (MASK >= END) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) keep(first + i, sums[i]);
  } else {
    constexpr int HALF = most(COUNT / 2, 1);
    const bool is_upper = thread_id() & MASK;
#pragma unroll
    for (int i = 0; i < HALF; ++i) {
      const float low = sums[i], high = sums[COUNT - HALF + i];
      const int received = exchange_word<MASK>(bit_cast<int>(is_upper ? low : high));
      sums[i] = (is_upper ? high : low) + bit_cast<float>(received);
    }
    // With one sum left, the upper lane's number goes out of range, so that only the lower keeps it.
    const int skipped = COUNT > 1 ? HALF : N;
    sum_over_lanes<2 * MASK, HALF, END>(sums, first + is_upper * skipped, keep);
  }
}

// Add up the tiles that the waves have written, and call `finish(m, n, sums)` with WIDTH at a time.
template <int BLOCK_N, int WIDTH, int WAVES, int SIZE, class Finish>
DEVICE void finish_by_wave(const float (&by_wave)[WAVES][SIZE], const Finish& finish) {
  barrier();
  for (int first = thread_id() * WIDTH; first < SIZE; first += WAVES * WAVE * WIDTH) {
    Vector<float, WIDTH> totals = {};
#pragma unroll
    for (int i = 0; i < WAVES * WIDTH; ++i) totals[i % WIDTH] += by_wave[i / WIDTH][first + i % WIDTH];
    finish(first / BLOCK_N, first % BLOCK_N, totals);
  }
}

// Call `finish(m, n, sums)` with each WIDTH neighbours of this workgroup's columns of `a @ b.T`.
//
// `Config` has BLOCK_M, which is at least M, BLOCK_N, WAVES, and STAGES, which is 2 if B is loaded a
// step before its use. Each thread takes a chunk of K in each step.
template <class Config, int WIDTH, class A, class B, class Finish>
DEVICE void few_row_matmul(const A& a, const B& b, const Finish& finish) {
  using Index = typename A::Index;
  constexpr int ROWS = Config::BLOCK_M, BLOCK_N = Config::BLOCK_N, WAVES = Config::WAVES;
  // Neighbouring lanes take neighbouring memory, which for a row-major B is neighbouring columns.
  constexpr int COLUMNS = B::ALONG_K ? BLOCK_N : least(CHUNK, 32 / ROWS);
  constexpr int LANES_N = BLOCK_N / COLUMNS, STEP = WAVES * WAVE / LANES_N * CHUNK;
  constexpr int LEAD = (Config::STAGES - 1) * STEP, COUNT = ROWS * COLUMNS;

  const Index first_n = Index(group_id()) * BLOCK_N;
  const int own_n = thread_id() % LANES_N * COLUMNS, own_k = thread_id() / LANES_N * CHUNK;
  Block<A, ROWS> left;
  Block<B, COLUMNS> right;
  left.place(a, 0, own_k);
  right.place(b, first_n + own_n, own_k);
  if (LEAD) right.template fetch<true>(b, 0);

  float sums[COUNT] = {};
  const auto accumulate = [&](const Block<B, COLUMNS>& weights) INLINED {
#pragma unroll
    for (int k = 0; k < CHUNK; ++k) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        sums[i] = fma(float(left.at(i / COLUMNS, k)), float(weights.at(i % COLUMNS, k)), sums[i]);
    }
  };

  Index k = 0;
#pragma unroll 1
  for (; LEAD + STEP <= a.depth - k; k += STEP) {
    if constexpr (LEAD > 0) {
      const auto arrived = right;
      left.template fetch<false>(a, k);  // first, as loads arrive in order and it is wanted at once
      right.template fetch<false>(b, k + LEAD);
      accumulate(arrived);
    } else {
      right.template fetch<false>(b, k);
      left.template fetch<false>(a, k);
      accumulate(right);
    }
  }
#pragma unroll 1
  for (bool has_arrived = LEAD > 0; k < a.depth; k += STEP, has_arrived = false) {
    if (!has_arrived) right.template fetch<true>(b, k);
    left.template fetch<true>(a, k);
    accumulate(right);
  }

  SHARED float by_wave[WAVES][ROWS * BLOCK_N];
  sum_over_lanes<LANES_N, COUNT>(sums, 0, [&](int i, float total) INLINED {
    if (i < COUNT) by_wave[thread_id() / WAVE][i / COLUMNS * BLOCK_N + own_n + i % COLUMNS] = total;
  });
  finish_by_wave<BLOCK_N, WIDTH>(by_wave, [&](int m, int n, Vector<float, WIDTH> totals) INLINED {
    if (m < a.rows && n < b.rows - first_n) finish(m, first_n + n, totals);
  });
}

}  // namespace inductor_rocm
