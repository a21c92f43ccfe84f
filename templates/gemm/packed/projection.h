// Several matmuls of the same few rows, with what comes before and after them, in one launch.
//
// Their columns count as those of one matrix. A workgroup has TEAMS teams of WAVES waves, and each
// team streams one tile. So the teams share the work on the rows, and an element finds its partner
// (the other half of a rotation, or the gate) in the next team.

#include "gemm/packed/streamed.h"

namespace inductor_rocm {

// Rows in LDS. After every RUN elements there is a gap, so that lanes read from different banks.
template <class T_, int PITCH, int RUN> struct StagedRows {
  using T = T_;
  using Index = int;
  static constexpr bool ALONG_K = true;
  static constexpr int WIDTH = CHUNK, k_stride = 1;

  const T* data;
  int rows;
};

template <class T, int PITCH, int RUN, class Index>
DEVICE const T* address_in(const StagedRows<T, PITCH, RUN>& a, Index row, int k, int further) {
  const uint32_t depth = k + further;
  return a.data + (row * PITCH + depth + depth / RUN * CHUNK);
}

// One of the matmuls, and a column of it.
template <class W, class Finish> struct Part {
  W weights;
  Finish finish;  // from a sum, its row and its column, to the result
  int n;
};

template <class W, class Finish> DEVICE Part<W, Finish> part(const W& weights, const Finish& finish, int n) {
  return {weights, finish, n};
}

// Neighbouring matmuls that share their code. `at(column)` gives the `Part` that has that column.
template <int COLUMNS_, class At> struct Run {
  static constexpr int COLUMNS = COLUMNS_;
  At at;
  using W = decltype(at(0).weights);
};

template <int COLUMNS, class At> DEVICE Run<COLUMNS, At> run_of(const At& at) { return {at}; }

// Call `use(part)` with the part that has a column.
template <class Use, class First, class... Rest>
DEVICE void with_part(int column, const Use& use, const First& first, const Rest&... rest) {
  if constexpr (sizeof...(Rest) == 0) use(first.at(column));
  else if (column < First::COLUMNS) use(first.at(column));
  else with_part(column - First::COLUMNS, use, rest...);
}

// The first column of a tile. In each PERIOD of the columns, each of the first DISTANCE has its
// partner DISTANCE further on, and the tiles of those two runs take turns.
template <class Config> DEVICE int first_column(uint32_t tile) {
  constexpr uint32_t BLOCK_N = Config::BLOCK_N, PERIOD = Config::PERIOD, DISTANCE = Config::DISTANCE;
  const uint32_t place = tile * BLOCK_N, start = place / PERIOD * PERIOD, inner = place % PERIOD / BLOCK_N;
  if (DISTANCE == 1 || inner * BLOCK_N >= 2 * DISTANCE || start + 2 * DISTANCE > Config::COLUMNS) return place;
  return start + inner / 2 * BLOCK_N + inner % 2 * DISTANCE;
}

// For a number that is the same in all of a wave's lanes. The compiler then keeps it in a scalar.
DEVICE int uniform(int number) {
#ifdef __AMDGCN__
  return __builtin_amdgcn_readfirstlane(number);
#else
  return __shfl_sync(~0u, number, 0);
#endif
}

// Registers that hold any one of some types.
template <class... Types> struct Held {
  uint32_t words[(sizeof(Types) + ...) / 4];  // those that are never written take no register

  template <class T> DEVICE void put(const T& value) {
    const auto own = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = own[i];
  }

  template <class T> DEVICE T get() const {
    Vector<uint32_t, sizeof(T) / 4> own;
#pragma unroll
    for (int i = 0; i < sizeof(T) / 4; ++i) own[i] = words[i];
    return bit_cast<T>(own);
  }
};

// `stage(meanwhile)` makes the rows of `a`, and calls `meanwhile` once its own loads are under way.
// `emit(x, {element, partner})` gets each element of the result. `Config` is that of a `Stream`, with
// TEAMS, COLUMNS, PERIOD and DISTANCE.
template <template <class, class, class> class Lanes, class Config, class A, class Stage, class Emit, class... Runs>
DEVICE void projection(const A& a, const Stage& stage, const Emit& emit, const Runs&... runs) {
  using T = typename A::T;
  constexpr int BLOCK_N = Config::BLOCK_N, WAVES = Config::WAVES, TEAMS = Config::TEAMS, COLUMNS = Config::COLUMNS;
  constexpr int THREADS = TEAMS * WAVES * WAVE, SPAN = TEAMS * BLOCK_N;
  SHARED float by_wave[TEAMS * WAVES][Config::BLOCK_M * BLOCK_N];

  // A team past the edge repeats the last tile.
  const int wave = uniform(thread_id() / WAVE);
  const int tile = least(group_id() * TEAMS + wave / WAVES, (COLUMNS - 1) / BLOCK_N);
  const auto with_stream = [&](const auto& use) INLINED {
    with_part(first_column<Config>(tile), [&](const auto& own) INLINED {
      use(Stream<Lanes, Config, A, decltype(own.weights)>{own.weights, own.n, 0});
    }, runs...);
  };

  // The first weights travel while the rows are made. They wait in registers that all parts share.
  Held<typename Stream<Lanes, Config, A, typename Runs::W>::Units...> held;
  stage([&]() INLINED {
#ifndef __AMDGCN__
    if (wave < 0) return;  // never, but without a branch NVIDIA's assembler moves the loads past the barriers
#endif
    with_stream([&](const auto& stream) INLINED { held.put(stream.fetch(stream.own_first())); });
  });
  (runs.at(0).weights.fill_tables(THREADS), ...);
  with_stream([&](const auto& stream) INLINED {
    stream.sum(a, 0, held.template get<decltype(stream.fetch(0))>(), by_wave[wave]);
  });
  barrier();

  // Partners go to neighbouring lanes.
#pragma unroll 1
  for (int first = wave * WAVE; first < a.rows * SPAN; first += THREADS) {
    const uint32_t number = first + thread_id() % WAVE, place = number % SPAN;
    const uint32_t team = Config::DISTANCE == 1 ? place / BLOCK_N : place / (2 * BLOCK_N) * 2 + place % 2;
    const int m = number / SPAN, n = (Config::DISTANCE == 1 ? place : place / 2) % BLOCK_N;
    const int column = first_column<Config>(group_id() * TEAMS + team) + n;
    const bool is_inside = m < a.rows && column < COLUMNS;
    float sum = 0;
    if (is_inside) {
#pragma unroll
      for (int i = 0; i < WAVES; ++i) sum += by_wave[team * WAVES + i][m * BLOCK_N + n];
      with_part(column, [&](const auto& own) INLINED {
        using W = decltype(own.weights);
        constexpr bool MAY_SPOIL = Lanes<Config, A, W>::CANCELS || Lanes<Config, A, W>::IN_STEP;
        if (MAY_SPOIL && __builtin_expect(sum - sum != 0, 0)) sum = plain_sum(a, own.weights, m, own.n, 0, W::UNITS);
        sum = own.finish(sum, m, own.n);
      }, runs...);
    }
    const float partner = bit_cast<float>(exchange_word<1>(bit_cast<int>(sum)));
    if (is_inside) emit(m * COLUMNS + column, Vector<T, 2>{{T(sum), T(partner)}});
  }
}

}  // namespace inductor_rocm
