// A tiled matmul in fp32, for chips whose matrix unit does not take it. Each thread keeps a patch of
// the output in registers, so that an element from LDS feeds up to eight multiplications.

#include "gemm/tiles/dense.h"
#include "math.h"

namespace inductor_rocm {

constexpr int QUAD = 4;  // elements in 16 bytes
using Quad = Vector<float, QUAD>;

// One step along K of ROWS rows of an operand, on its way from global memory to LDS. There the rows
// are neighbours, so that a thread reads four of them at once.
template <class Operand, int ROWS, int BLOCK_K, int THREADS> class Panel {
  using Index = typename Operand::Index;
  using Offset = typename ByteOffset<Index>::type;
  static constexpr bool ALONG_K = Operand::ALONG_K;
  static constexpr int WIDTH = least(Operand::WIDTH, QUAD), PIECES = QUAD / WIDTH;
  static constexpr int PASSES = ROWS * BLOCK_K / QUAD / THREADS;
  static constexpr int PITCH = ROWS + (ALONG_K ? QUAD : 0);  // which spreads a row over the banks
  static_assert(PASSES > 0, "each thread loads a quad");

  Offset offsets[PASSES][ALONG_K ? 1 : PIECES];
  Vector<float, WIDTH> pieces[PASSES][PIECES];

  // Neighbouring threads take neighbouring memory.
  DEVICE static int first(int pass) { return (pass * THREADS + thread_id()) * QUAD; }
  DEVICE static int row_of(int pass) { return ALONG_K ? first(pass) / BLOCK_K : first(pass) % ROWS; }
  DEVICE static int k_of(int pass) { return ALONG_K ? first(pass) % BLOCK_K : first(pass) / ROWS; }

 public:
  static constexpr int ELEMENTS = BLOCK_K * PITCH;

  // Rows past the edge become copies of the last, so that loads need no guard against them.
  DEVICE Panel(const Operand& operand, Index first_row) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll
      for (int i = 0; i < (ALONG_K ? 1 : PIECES); ++i) {
        const Offset last = operand.rows - (ALONG_K ? 1 : WIDTH);
        const Offset row = least<Offset>(Offset(first_row) + row_of(pass) + i * WIDTH, last);
        offsets[pass][i] = (row * operand.row_stride + Offset(k_of(pass)) * operand.k_stride) * sizeof(float);
      }
    }
  }

  // With GUARDED, what lies past K becomes zero.
  template <bool GUARDED> DEVICE void fetch(const Operand& operand, Index k) {
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int further = ALONG_K ? i * WIDTH : 0;
      const auto start = (const char*)(operand.data + (int64_t(k) + further) * operand.k_stride);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const bool is_inside = !GUARDED || k_of(pass) + further < operand.depth - k;
        const auto address = (const float*)(start + offsets[pass][ALONG_K ? 0 : i]);
        pieces[pass][i] = load_if<WIDTH>(is_inside, address);
      }
    }
  }

  DEVICE void write(float* lds) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Quad quad = bit_cast<Quad>(pieces[pass]);
      const int place = k_of(pass) * PITCH + row_of(pass);
      if constexpr (ALONG_K) {
#pragma unroll
        for (int i = 0; i < QUAD; ++i) lds[place + i * PITCH] = quad[i];
      } else {
        store(lds + place, quad);
      }
    }
  }

  DEVICE static Quad read(const float* lds, int quad, int k) {
    return load<QUAD>(lds + k * PITCH + quad * QUAD);
  }
};

// Keep AMD's compiler from reading all of a step's operands before it multiplies any. They would spill.
template <int DOWN, int ACROSS> DEVICE void settle(Quad (&sums)[DOWN][ACROSS]) {
#ifdef __AMDGCN__
#pragma unroll
  for (int i = 0; i < DOWN * ACROSS * QUAD; ++i)
    asm volatile("" : "+v"(sums[i / QUAD / ACROSS][i / QUAD % ACROSS][i % QUAD]));
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Call `finish(m, n, sums)` with each WIDTH neighbours of this workgroup's tile of `a @ b.T`.
//
// `Config` has BLOCK_M, BLOCK_N, BLOCK_K, WAVES_M, WAVES_N and TileMap. A thread has DOWN x ACROSS
// squares of 4 x 4. They lie as far apart as the threads reach, so that LDS has no conflicts.
template <class Config, int WIDTH, class A, class B, class Finish>
DEVICE void vector_matmul(const A& a, const B& b, const Finish& finish) {
  using Index = typename A::Index;
  constexpr int BLOCK_M = Config::BLOCK_M, BLOCK_N = Config::BLOCK_N, BLOCK_K = Config::BLOCK_K;
  constexpr int THREADS = Config::WAVES_M * Config::WAVES_N * WAVE;
  constexpr int SQUARES = BLOCK_M * BLOCK_N / THREADS / (QUAD * QUAD);
  constexpr int DOWN = least(SQUARES, 2), ACROSS = SQUARES / DOWN;
  constexpr int THREADS_M = BLOCK_M / QUAD / DOWN, THREADS_N = BLOCK_N / QUAD / ACROSS;
  constexpr int LANES_N = least(THREADS_N, 8);
  constexpr int RUN = 128;  // of K. Summing each run by itself cuts the rounding error of a long K.
  using PanelA = Panel<A, BLOCK_M, BLOCK_K, THREADS>;
  using PanelB = Panel<B, BLOCK_N, BLOCK_K, THREADS>;

  const auto tile = Config::TileMap::own((a.rows - 1) / BLOCK_M + 1, (b.rows - 1) / BLOCK_N + 1);
  const Index first_m = Index(tile[0]) * BLOCK_M, first_n = Index(tile[1]) * BLOCK_N;
  const int own_m = thread_id() / LANES_N % THREADS_M;
  const int own_n = thread_id() % LANES_N + thread_id() / (LANES_N * THREADS_M) * LANES_N;

  SHARED __attribute__((aligned(16))) float lds_a[2][PanelA::ELEMENTS];
  SHARED __attribute__((aligned(16))) float lds_b[2][PanelB::ELEMENTS];
  PanelA panel_a(a, first_m);
  PanelB panel_b(b, first_n);
  Quad sums[DOWN * QUAD][ACROSS] = {}, totals[DOWN * QUAD][ACROSS] = {};

  const auto publish = [&](int buffer) INLINED {
    panel_a.write(lds_a[buffer]);
    panel_b.write(lds_b[buffer]);
    barrier();
  };
  const auto multiply = [&](int buffer) INLINED {
#pragma unroll
    for (int k = 0; k < BLOCK_K; ++k) {
      Quad left[DOWN], right[ACROSS];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) left[i] = PanelA::read(lds_a[buffer], own_m + i * THREADS_M, k);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) right[j] = PanelB::read(lds_b[buffer], own_n + j * THREADS_N, k);
#pragma unroll
      for (int i = 0; i < DOWN * QUAD; ++i) {
#pragma unroll
        for (int j = 0; j < ACROSS * QUAD; ++j) {
          float& sum = sums[i][j / QUAD][j % QUAD];
          sum = fma(left[i / QUAD][i % QUAD], right[j / QUAD][j % QUAD], sum);
        }
      }
      if (k % 2) settle(sums);
    }
  };
  const auto close_run = [&]() INLINED {
#pragma unroll
    for (int i = 0; i < DOWN * QUAD; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS * QUAD; ++j) {
        totals[i][j / QUAD][j % QUAD] += sums[i][j / QUAD][j % QUAD];
        sums[i][j / QUAD][j % QUAD] = 0;
      }
    }
  };

  // Only the last part of K can be partial. It goes first, which keeps its guards out of the loop.
  const Index last_k = (a.depth - 1) / BLOCK_K * BLOCK_K;
  panel_a.template fetch<true>(a, last_k);
  panel_b.template fetch<true>(b, last_k);
  publish(0);
  int buffer = 0;
#pragma nounroll
  for (Index k = 0; k < last_k;) {
    const Index end = k + least<Index>(RUN, last_k - k);
#pragma nounroll
    for (; k < end; k += BLOCK_K) {
      panel_a.template fetch<false>(a, k);
      panel_b.template fetch<false>(b, k);
      multiply(buffer);
      publish(buffer ^= 1);
    }
    close_run();
  }
  multiply(buffer);
  close_run();

#pragma unroll
  for (int i = 0; i < DOWN * QUAD; ++i) {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const auto parts = bit_cast<Vector<Vector<float, WIDTH>, QUAD / WIDTH>>(totals[i][j]);
      const int down = (own_m + i / QUAD * THREADS_M) * QUAD + i % QUAD;
      const int across = (own_n + j * THREADS_N) * QUAD;
#pragma unroll
      for (int part = 0; part < QUAD / WIDTH; ++part) {
        if (down < a.rows - first_m && across + part * WIDTH < b.rows - first_n)
          finish(first_m + down, first_n + across + part * WIDTH, parts[part]);
      }
    }
  }
}

}  // namespace inductor_rocm
