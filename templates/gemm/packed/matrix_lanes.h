// Up to 16 rows on the matrix unit, with each lane feeding it the units that it has loaded itself.
//
// A matrix instruction takes a column from each of ACROSS lanes, and other depths of K from the
// other lanes. Their order does not matter, as each lane also supplies A at the same depths.

#include "gemm/packed/streamed.h"
#ifdef __AMDGCN__
#include "gemm/matrix.h"
#endif

namespace inductor_rocm {

#ifdef __AMDGCN__

template <class T, int ROWS> struct MatrixTile {
  static constexpr int ACROSS = matrix::SIDE, OWN_ROWS = 1;

  matrix::Sums sums = {};

  DEVICE static int across() { return thread_id() % ACROSS; }
  DEVICE static int down() { return thread_id() / ACROSS; }

  DEVICE static matrix::Fragment<T> operand(Chunk own) {
    if constexpr (matrix::CHUNKS == 1) return bit_cast<matrix::Fragment<T>>(own);
    else {  // both halves of the wave need the chunks of both, in the same order
      const auto words = bit_cast<Vector<int, 4>>(own);
      Vector<int, 4 * matrix::CHUNKS> both;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int other = __builtin_amdgcn_permlanex16(0, words[i], 0x76543210, 0xfedcba98, true, false);
        both[i] = down() % 2 ? other : words[i];
        both[i + 4] = down() % 2 ? words[i] : other;
      }
      return bit_cast<matrix::Fragment<T>>(both);
    }
  }

  DEVICE void add(const Chunk (&rows)[OWN_ROWS], Chunk weights) {
    sums = matrix::multiply(operand(rows[0]), operand(weights), sums);
    matrix::settle(sums);
  }

  // Call `keep(row, lane, sum)`, where the sum is for the column of that lane.
  template <class Keep> DEVICE void hand_over(const Keep& keep) const {
    const int group = down() % matrix::GROUPS;
    const auto run = matrix::in_order(sums, group);
#pragma unroll
    for (int i = 0; i < matrix::RUN; ++i) keep(across(), group * matrix::RUN + i, run[i]);
  }
};

#else

template <class T, int ROWS> struct MatrixTile {
  static constexpr int ACROSS = 8, OWN_ROWS = ROWS > ACROSS ? 2 : 1;

  float sums[4] = {};

  DEVICE static int across() { return thread_id() % WAVE / 4; }
  DEVICE static int down() { return thread_id() / WAVE * 4 + thread_id() % 4; }

  DEVICE void add(const Chunk (&rows)[OWN_ROWS], Chunk weights) {
    using Parts = Vector<uint32_t, 4>;
    const Parts b = bit_cast<Parts>(weights), top = bit_cast<Parts>(rows[0]);
    const Parts bottom = OWN_ROWS > 1 ? bit_cast<Parts>(rows[OWN_ROWS - 1]) : Parts{};
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      multiply_add<T>(sums, {top[i], bottom[i], top[i + 1], bottom[i + 1]}, {b[i], b[i + 1]});
  }

  template <class Keep> DEVICE void hand_over(const Keep& keep) const {
#pragma unroll
    for (int i = 0; i < 2 * OWN_ROWS; ++i) keep(across() + i / 2 * ACROSS, down() % 4 * 2 + i % 2, sums[i]);
  }
};

#endif

template <class Config, class A, class W> struct MatrixLanes {
  using Tile = MatrixTile<typename A::T, Config::BLOCK_M>;
  static constexpr int ACROSS = Tile::ACROSS, COLUMNS = Config::BLOCK_N / ACROSS;
  static constexpr bool IN_STEP = true, CANCELS = false;

  Tile tiles[COLUMNS];

  DEVICE static int across() { return Tile::across(); }
  DEVICE static int down() { return Tile::down(); }

  DEVICE void add(const A& a, typename A::Index first_m, const W& weights, const typename W::Unit* units, bool is_inside) {
#pragma unroll
    for (int first = 0; first < W::DEPTH; first += CHUNK) {
      Chunk rows[Tile::OWN_ROWS] = {};
#pragma unroll
      for (int i = 0; i < Tile::OWN_ROWS; ++i) {
        const int m = across() + i * ACROSS;
        if (is_inside && m < Config::BLOCK_M) rows[i] = bit_cast<Chunk>(chunk_of(a, first_m + m, units[0].k, W::depth(first)));
      }
#pragma unroll
      for (int n = 0; n < COLUMNS; ++n) {
        if constexpr (W::PAIRS_ARE_WEIGHTS) {
          Vector<uint32_t, CHUNK / 2> pairs;
#pragma unroll
          for (int i = 0; i < CHUNK / 2; ++i) pairs[i] = weights.pair(units[n / W::WIDTH], first + 2 * i, n % W::WIDTH);
          tiles[n].add(rows, bit_cast<Chunk>(pairs));
        } else {
          float numbers[CHUNK];
          decode(weights, units[n / W::WIDTH], first, n % W::WIDTH, numbers);
          tiles[n].add(rows, rounded<typename A::T>(numbers));
        }
      }
    }
  }

  template <class Keep> DEVICE void hand_over(const Keep& keep) const {
#pragma unroll
    for (int n = 0; n < COLUMNS; ++n) {
      tiles[n].hand_over([&](int m, int lane, float sum) INLINED {
        if (m < Config::BLOCK_M) keep(m, lane * COLUMNS + n, sum);
      });
    }
  }
};

}  // namespace inductor_rocm
