// Reductions. Each is a state that starts empty, takes elements, and merges with another.
// `merge` is commutative, so all the threads of a reduction end with the same result.

#include "math.h"

namespace inductor_rocm {

template <class T> DEVICE T highest() {
  return T(T(-1) < T(0) ? ~0ull >> (65 - 8 * sizeof(T)) : ~0ull);
}
template <class T> DEVICE T lowest() { return T(-1 - uint64_t(highest<T>())); }
template <> DEVICE bool lowest() { return false; }
template <> DEVICE float highest() { return infinity(); }
template <> DEVICE float lowest() { return -infinity(); }
template <> DEVICE double highest() { return infinity(); }
template <> DEVICE double lowest() { return -infinity(); }

#define REDUCTION(Name, empty, combined)                \
  template <class T> struct Name {                      \
    T value = empty;                                    \
    DEVICE void add(T x) { value = combined; }          \
    DEVICE void merge(Name other) { add(other.value); } \
  };

REDUCTION(Sum, T(0), value + x)
REDUCTION(Product, T(1), value * x)
REDUCTION(WrappingSum, T(0), wrapping_add(value, x))
REDUCTION(WrappingProduct, T(1), wrapping_mul(value, x))
REDUCTION(XorSum, T(0), value ^ x)
REDUCTION(Max, lowest<T>(), maximum(value, x))
REDUCTION(Min, highest<T>(), minimum(value, x))
REDUCTION(MaxNumber, lowest<T>(), fmax(value, x))  // passes over NaNs

#undef REDUCTION

// A NaN wins, and among equals the first.
template <class T, class Index, bool IS_MAX> struct Extreme {
  T value = IS_MAX ? lowest<T>() : highest<T>();
  Index index = highest<Index>();

  DEVICE void add(T x, Index position) {
    const bool is_better = (IS_MAX ? x > value : x < value) | (is_nan(x) & !is_nan(value));
    const bool is_equal = (x == value) | (is_nan(x) & is_nan(value));
    if (is_better | (is_equal & (position < index))) value = x, index = position;
  }
  DEVICE void merge(Extreme other) { add(other.value, other.index); }
};

template <class T, class Index> using ArgMax = Extreme<T, Index, true>;
template <class T, class Index> using ArgMin = Extreme<T, Index, false>;

// The mean and the sum of squared deviations, in one pass.
template <class T> struct Welford {
  T mean = 0, m2 = 0, weight = 0;

  DEVICE void add(T x) {
    const T delta = x - mean;
    weight += 1;
    mean += delta * (1 / weight);
    m2 += delta * (x - mean);
  }
  DEVICE void add(T its_mean, T its_m2, T its_weight) { merge({its_mean, its_m2, its_weight}); }

  DEVICE void merge(Welford other) {
    // The heavier comes first. That keeps the correction small, and makes the order not matter.
    const bool leads = (weight > other.weight) | ((weight == other.weight) & (mean < other.mean));
    const Welford a = leads ? *this : other, b = leads ? other : *this;
    const T delta = b.mean - a.mean;
    weight = a.weight + b.weight;
    const T share = b.weight / weight;
    mean = b.weight == 0 ? a.mean : a.mean + delta * share;
    m2 = b.weight == 0 ? a.m2 : a.m2 + b.m2 + delta * delta * a.weight * share;
  }
};

// The maximum, and the sum of exp(x - maximum), in one pass.
template <class T> struct Softmax {
  T max = lowest<T>(), sum = 0;

  DEVICE void add(T x) { add(x, 1); }
  DEVICE void add(T its_max, T its_sum) {
    const T scale = its_max == max ? T(1) : exp(-fabs(its_max - max));
    sum = its_max > max ? fma(sum, scale, its_sum) : fma(its_sum, scale, sum);
    max = maximum(max, its_max);
  }
  DEVICE void merge(Softmax other) { add(other.max, other.sum); }
};

// The word that lane `this lane ^ MASK` holds.
template <int MASK> DEVICE int exchange_word(int word) {
#ifdef __AMDGCN__
  // DPP costs no trip to the LDS crossbar, but has only these three patterns on every chip.
  constexpr int DPP = MASK == 1 ? 0xb1 : MASK == 2 ? 0x4e : MASK == 8 ? 0x128 : 0;
  if constexpr (DPP != 0) return __builtin_amdgcn_update_dpp(0, word, DPP, 0xf, 0xf, true);
  else if constexpr (MASK < 32) return __builtin_amdgcn_ds_swizzle(word, MASK << 10 | 0x1f);
  else return __builtin_amdgcn_ds_bpermute((thread_id() % WAVE ^ MASK) * 4, word);
#else
  return __shfl_xor_sync(~0u, word, MASK);
#endif
}

template <class State> struct Padded { alignas(int) alignas(State) State state; };
template <class State> using WordsOf = Vector<int, sizeof(Padded<State>) / 4>;

template <class State> DEVICE WordsOf<State> to_words(State state) {
  Padded<State> padded = bit_cast<Padded<State>>(WordsOf<State>{});
  padded.state = state;
  return bit_cast<WordsOf<State>>(padded);
}

template <class State> DEVICE State from_words(const WordsOf<State>& words) {
  return bit_cast<Padded<State>>(words).state;
}

// Hide from the compiler that a packed row is unchanged. It would otherwise keep all that the last
// pass computed from the row, in twice the registers.
template <class T, int N> DEVICE void start_afresh(Vector<T, N>& vector) {
  WordsOf<Vector<T, N>> words = to_words(vector);
#pragma unroll
  for (int i = 0; i < sizeof(words) / 4; ++i) {
#ifdef __AMDGCN__
    asm volatile("" : "+v"(words[i]));
#else
    asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(words[i]));  // ptxas sees through a move
#endif
  }
  vector = from_words<Vector<T, N>>(words);
}

template <int MASK, int END, class State> DEVICE void merge_in_wave(State& state) {
  if constexpr (MASK < END && MASK < WAVE) {
    WordsOf<State> words = to_words(state);
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; ++i) words[i] = exchange_word<MASK>(words[i]);
    state.merge(from_words<State>(words));
    merge_in_wave<2 * MASK, END>(state);
  }
}

// Merge the states of COUNT threads that lie STRIDE apart, and give each of them the result. Both
// are powers of two, and STRIDE is at most a wave. If the threads span several waves, then
// STRIDE * COUNT is the whole workgroup.
template <int COUNT, int STRIDE = 1, class State, int N>
DEVICE void merge_threads(State (&states)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) merge_in_wave<STRIDE, STRIDE * COUNT>(states[i]);

  constexpr int WAVES = STRIDE * COUNT / WAVE;
  if constexpr (WAVES > 1) {
    SHARED WordsOf<State> partial[WAVES][N][STRIDE];
    const int wave = thread_id() / WAVE, lane = thread_id() % WAVE;
    barrier();  // an earlier reduction may still be reading
    if (lane < STRIDE) {
#pragma unroll
      for (int i = 0; i < N; ++i) partial[wave][i][lane] = to_words(states[i]);
    }
    barrier();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // The lanes of a reduction share out the waves' results, and then merge once more.
      constexpr int SHARERS = WAVE / STRIDE < WAVES ? WAVE / STRIDE : WAVES;
      const int first = lane / STRIDE % SHARERS;
      states[i] = from_words<State>(partial[first][i][lane % STRIDE]);
#pragma unroll
      for (int next = SHARERS; next < WAVES; next += SHARERS)
        states[i].merge(from_words<State>(partial[first + next][i][lane % STRIDE]));
      merge_in_wave<STRIDE, STRIDE * SHARERS>(states[i]);
    }
  }
}

template <int COUNT, int STRIDE = 1, class State> DEVICE void merge_threads(State& state) {
  State states[1] = {state};
  merge_threads<COUNT, STRIDE>(states);
  state = states[0];
}

}  // namespace inductor_rocm
