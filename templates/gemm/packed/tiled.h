// Packed weights as the second operand of `tiled_matmul`. They are decoded on their way into LDS.

#include "gemm/packed/decoding.h"
#include "gemm/tiled.h"

namespace inductor_rocm {

template <class T_, class Index_, class W> struct PackedOperand {
  using T = T_;
  using Index = Index_;
  static constexpr bool ALONG_K = true;

  W weights;
  Index rows;
};

// Each thread takes whole units, which here have neighbouring values of K.
template <class T, class Index, class W, int ROWS, int BLOCK_K, int THREADS>
class Tile<PackedOperand<T, Index, W>, ROWS, BLOCK_K, THREADS> : public TileInLds<T, true, ROWS, BLOCK_K, 1> {
  using Operand = PackedOperand<T, Index, W>;
  static constexpr int DOWN = BLOCK_K / W::DEPTH, UNITS = DOWN * ROWS / W::WIDTH;
  static constexpr int PASSES = most(UNITS / THREADS, 1), K = W::UNITS * W::DEPTH;

  const W weights;
  const int first_row;
  typename W::Unit units[PASSES];
  bool is_inside[PASSES];

  DEVICE static int number(int pass) { return (pass * THREADS + thread_id()) % UNITS; }

 public:
  DEVICE Tile(const Operand& operand, Index first_row) : weights(operand.weights), first_row(first_row) {
    weights.fill_tables(THREADS);
  }

  template <bool GUARDED> DEVICE void fetch(const Operand&, Index first_k) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int k = first_k + number(pass) % DOWN * W::DEPTH;
      const int n = least(first_row + number(pass) / DOWN * W::WIDTH, W::COLUMNS - W::WIDTH);
      is_inside[pass] = !GUARDED || K % BLOCK_K == 0 || k < K;
      units[pass] = weights.fetch(is_inside[pass] ? k : 0, n);
    }
  }

  DEVICE void write(Chunk* lds) const {
    if (UNITS < THREADS && thread_id() >= UNITS) return;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      weights.validate(units[pass]);
#pragma unroll
      for (int i = 0; i < W::WIDTH * W::DEPTH; i += CHUNK) {
        float numbers[CHUNK];
        decode(weights, units[pass], i % W::DEPTH, i / W::DEPTH, numbers);
        const int row = number(pass) / DOWN * W::WIDTH + i / W::DEPTH;
        const int plane = (number(pass) % DOWN * W::DEPTH + i % W::DEPTH) / CHUNK;
        lds[this->slot(row, plane)] = is_inside[pass] ? rounded<T>(numbers) : Chunk{};
      }
    }
  }
};

}  // namespace inductor_rocm
