// A tiled matmul on the matrix unit. What differs between chips is in matrix.h.

#include "gemm/matrix.h"
#include "gemm/tiles/dense.h"

namespace inductor_rocm {

// One step along K of ROWS rows of an operand, in LDS. A thread writes BLOCK_ROWS rows at a time.
//
// Each chunk of K has a plane, with one 16-byte slot for each row, so that transposed operands are
// transposed as they are stored. LDS serves eight such slots at a time, without a conflict if they
// differ modulo 8. Lanes that read take eight neighbouring rows, which do differ. Lanes that write
// take the chunks of a row, or rows far apart, and `slot` makes those differ too.
template <class T, bool ALONG_K, int ROWS, int BLOCK_K, int BLOCK_ROWS> struct TileInLds {
  // Where all of a wave reads one plane, shifting the planes serves, and needs fewer registers.
  static constexpr int PLANES = BLOCK_K / CHUNK, SPREAD = most(8 / PLANES, 1);
  static constexpr int PADDING = ALONG_K && matrix::GROUPS_AGREE ? SPREAD : 0;
  static constexpr int SLOTS = (ROWS + PADDING) * PLANES;

  DEVICE static int slot(int row, int plane) {
    if (PADDING) return plane * (ROWS + PADDING) + row;
    const int twist = ALONG_K ? plane * SPREAD % 8 : row / 8 % BLOCK_ROWS;
    return plane * ROWS + (row & ~7) + ((row & 7) ^ twist);
  }

  // The lane's part of the fragment that starts at `row`, and at `k` within the step.
  DEVICE static auto read(const Chunk* lds, int row, int k) {
    const int lane = thread_id() % matrix::SIDE, group = thread_id() % WAVE / matrix::SIDE;
    matrix::Fragment<T> fragment;
#pragma unroll
    for (int i = 0; i < matrix::CHUNKS; ++i)
      fragment.chunks[i] = lds[slot(row + lane, k / CHUNK + matrix::first_chunk(group) + i)];
    return fragment;
  }
};

constexpr DEVICE int block_rows(bool along_k, int rows, int block_k, int threads) {
  return along_k ? 1 : most(least(least(rows * block_k / CHUNK / threads, rows / 8), CHUNK), 2);
}

// The same, on its way there from global memory.
template <class Operand, int ROWS, int BLOCK_K, int THREADS>
class Tile : public TileInLds<typename Operand::T, Operand::ALONG_K, ROWS, BLOCK_K,
                              block_rows(Operand::ALONG_K, ROWS, BLOCK_K, THREADS)> {
  static constexpr bool ALONG_K = Operand::ALONG_K;
  static constexpr int PLANES = BLOCK_K / CHUNK, BLOCK_ROWS = block_rows(ALONG_K, ROWS, BLOCK_K, THREADS);
  static constexpr int BLOCKS = ROWS * PLANES / BLOCK_ROWS, PASSES = most(BLOCKS / THREADS, 1);

  Block<Operand, BLOCK_ROWS> blocks[PASSES];

  // Neighbouring threads take neighbouring memory.
  DEVICE static int number(int pass) { return (pass * THREADS + thread_id()) % BLOCKS; }
  DEVICE static int row_of(int n) { return ALONG_K ? n / PLANES : n * BLOCK_ROWS % ROWS; }
  DEVICE static int plane_of(int n) { return ALONG_K ? n % PLANES : n * BLOCK_ROWS / ROWS; }

 public:
  DEVICE Tile(const Operand& operand, typename Operand::Index first_row) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      blocks[pass].place(operand, first_row + row_of(number(pass)), plane_of(number(pass)) * CHUNK);
  }

  template <bool GUARDED> DEVICE void fetch(const Operand& operand, typename Operand::Index k) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) blocks[pass].template fetch<GUARDED>(operand, k);
  }

  DEVICE void write(Chunk* lds) const {
    if (BLOCKS < THREADS && thread_id() >= BLOCKS) return;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
#pragma unroll
      for (int i = 0; i < BLOCK_ROWS; ++i)
        lds[this->slot(row_of(number(pass)) + i, plane_of(number(pass)))] = blocks[pass].chunk(i);
    }
  }
};

// Call `finish(m, n, sums)` with each WIDTH neighbours of this workgroup's tile of `a @ b.T`.
//
// `Config` has BLOCK_M, BLOCK_N, BLOCK_K, WAVES_M, WAVES_N, BUFFERS (1 or 2) and TileMap.
template <class Config, int WIDTH, class A, class B, class Finish>
DEVICE void tiled_matmul(const A& a, const B& b, const Finish& finish) {
  using Index = typename A::Index;
  using matrix::SIDE;
  constexpr int BLOCK_M = Config::BLOCK_M, BLOCK_N = Config::BLOCK_N, BLOCK_K = Config::BLOCK_K;
  constexpr int WAVES_M = Config::WAVES_M, WAVES_N = Config::WAVES_N, BUFFERS = Config::BUFFERS;
  constexpr int DOWN = BLOCK_M / WAVES_M / SIDE, ACROSS = BLOCK_N / WAVES_N / SIDE;
  using TileA = Tile<A, BLOCK_M, BLOCK_K, WAVES_M * WAVES_N * WAVE>;
  using TileB = Tile<B, BLOCK_N, BLOCK_K, WAVES_M * WAVES_N * WAVE>;

  const auto tile = Config::TileMap::own((a.rows - 1) / BLOCK_M + 1, (b.rows - 1) / BLOCK_N + 1);
  const Index first_m = Index(tile[0]) * BLOCK_M, first_n = Index(tile[1]) * BLOCK_N;
  const int wave = thread_id() / WAVE;
  const int wave_m = wave / WAVES_N * DOWN * SIDE, wave_n = wave % WAVES_N * ACROSS * SIDE;

  SHARED Chunk lds_a[BUFFERS][TileA::SLOTS], lds_b[BUFFERS][TileB::SLOTS];
  TileA tile_a(a, first_m);
  TileB tile_b(b, first_n);
  matrix::Sums sums[DOWN][ACROSS] = {};

  const auto publish = [&](int buffer) INLINED {
    tile_a.write(lds_a[buffer]);
    tile_b.write(lds_b[buffer]);
    barrier();
  };
  const auto multiply = [&](int buffer) INLINED {
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += matrix::DEPTH) {
      matrix::Fragment<typename A::T> left[DOWN];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) left[i] = TileA::read(lds_a[buffer], wave_m + i * SIDE, k);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const auto right = TileB::read(lds_b[buffer], wave_n + j * SIDE, k);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) sums[i][j] = matrix::multiply(left[i], right, sums[i][j]);
      }
#pragma unroll
      for (int i = 0; i < DOWN * ACROSS; ++i) matrix::settle(sums[i / ACROSS][i % ACROSS]);
    }
  };

  const auto step = [&](Index k, int buffer) INLINED {
    tile_a.template fetch<false>(a, k);
    tile_b.template fetch<false>(b, k);
    __builtin_amdgcn_sched_barrier(0);  // these loads are in flight for the whole of the step
    multiply(buffer);
    __builtin_amdgcn_sched_barrier(0);
    if (BUFFERS == 1) barrier();
    publish((buffer + 1) % BUFFERS);
  };

  // Only the last part of K can be partial. It goes first, which keeps its guards out of the loop.
  const Index whole_steps = (a.depth - 1) / BLOCK_K, last_k = whole_steps * BLOCK_K;
  const int odd = whole_steps % BUFFERS;
  tile_a.template fetch<true>(a, last_k);
  tile_b.template fetch<true>(b, last_k);
  publish(odd);
  if (odd) step(0, BUFFERS - 1);
#pragma nounroll
  for (Index k = odd * BLOCK_K; k < last_k; k += BUFFERS * BLOCK_K) {
#pragma unroll  // so that every address in LDS is a constant from the lane's own
    for (int buffer = 0; buffer < BUFFERS; ++buffer) step(k + buffer * BLOCK_K, buffer);
  }
  multiply(0);

  const int lane = thread_id() % SIDE, group = thread_id() % WAVE / SIDE;
#pragma unroll
  for (int i = 0; i < DOWN; ++i) {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const auto run = matrix::in_order(sums[i][j], group);
      const auto parts = bit_cast<Vector<Vector<float, WIDTH>, matrix::RUN / WIDTH>>(run);
      const int down = wave_m + i * SIDE + lane, across = wave_n + j * SIDE + group * matrix::RUN;
#pragma unroll
      for (int part = 0; part < matrix::RUN / WIDTH; ++part) {
        if (down < a.rows - first_m && across + part * WIDTH < b.rows - first_n)
          finish(first_m + down, first_n + across + part * WIDTH, parts[part]);
      }
    }
  }
}

}  // namespace inductor_rocm
