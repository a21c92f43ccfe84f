// Read a matmul's operands from global memory, whichever way they are stored.

#include "core.h"

namespace inductor_rocm {

constexpr int CHUNK = 8;  // elements along K: 16 bytes, which is the unit of all that follows
using Chunk = Words<16>;

template <class T> constexpr DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> constexpr DEVICE T most(T a, T b) { return a < b ? b : a; }

// AMD's loads add a scalar address to a lane's 32-bit offset for free, but only if the compiler
// does not see through either. It would regroup the sum, and add 64 bits in every lane.
#ifdef __AMDGCN__
#define OPAQUE(registers, value) asm("" : registers(value))
#define GLOBAL __attribute__((address_space(1)))
#else
#define GLOBAL
#define OPAQUE(registers, value) (void)value
#endif

template <class Index> struct ByteOffset { using type = uint64_t; };
template <> struct ByteOffset<int> { using type = uint32_t; };

// A, or the transpose of B: `rows` rows of `depth` elements, where `depth` is K.
//
// ALONG_K says which axis is the nearer in memory. WIDTH neighbours along it may be loaded at once:
// they are contiguous and aligned, and the axis's length is a multiple of WIDTH.
template <class T_, class Index_, bool ALONG_K_, int WIDTH_> struct Operand {
  using T = T_;
  using Index = Index_;
  static constexpr bool ALONG_K = ALONG_K_;
  static constexpr int WIDTH = WIDTH_;

  const T* data;
  Index rows, depth, row_stride, k_stride;
};

// One thread's ROWS x CHUNK elements of an operand, in registers. It moves along K.
template <class Operand, int ROWS> class Block {
  using T = typename Operand::T;
  using Index = typename Operand::Index;
  using Offset = typename ByteOffset<Index>::type;

  // It is loaded as LINES lines along the nearer axis, each in PIECES accesses of WIDTH.
  static constexpr bool ALONG_K = Operand::ALONG_K;
  static constexpr int WIDTH = ALONG_K || Operand::WIDTH < ROWS ? Operand::WIDTH : ROWS;
  static constexpr int LINES = ALONG_K ? ROWS : CHUNK, PIECES = ROWS * CHUNK / LINES / WIDTH;
  static constexpr int ROWS_A_LOAD = ALONG_K ? 1 : WIDTH;
  using Piece = Words<WIDTH * sizeof(T)>;

  Offset offsets[ROWS / ROWS_A_LOAD];
  int first_k;
  Piece pieces[LINES][PIECES];

 public:
  // Rows past the edge become copies of the last, so that loads need no guard against them.
  DEVICE void place(const Operand& operand, Index row, int k) {
    first_k = k;
#pragma unroll
    for (int i = 0; i < ROWS / ROWS_A_LOAD; ++i) {
      const Offset own_row = least<Offset>(Offset(row) + i * ROWS_A_LOAD, operand.rows - ROWS_A_LOAD);
      offsets[i] = (own_row * operand.row_stride + Offset(k) * operand.k_stride) * sizeof(T);
    }
  }

  // Load from `k` further along than its place. With GUARDED, what lies past K becomes zero.
  // `k` is the same in every thread, so all that changes between steps is a scalar address.
  template <bool GUARDED> DEVICE void fetch(const Operand& operand, Index k) {
#pragma unroll
    for (Offset& offset : offsets) OPAQUE("+v", offset);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      auto start = (const GLOBAL char*)(operand.data + int64_t(k) * operand.k_stride);
      if constexpr (!ALONG_K) {
        start += int64_t(line) * operand.k_stride * sizeof(T);
        OPAQUE("+s", start);
      }
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) {
        const int further = ALONG_K ? piece * WIDTH : line;
        const int64_t skipped = ALONG_K ? int64_t(further) * operand.k_stride * sizeof(T) : 0;
        const auto address = (const char*)(start + skipped + offsets[ALONG_K ? line : piece]);
        Piece loaded = {};
        if (!GUARDED || first_k + further < operand.depth - k)
          loaded = *reinterpret_cast<const Piece*>(address);
        pieces[line][piece] = loaded;
      }
    }
  }

  DEVICE auto at(int row, int k) const {
    const auto elements = bit_cast<Vector<T, ROWS * CHUNK>>(pieces);
    return elements[ALONG_K ? row * CHUNK + k : k * ROWS + row];
  }

#ifdef __AMDGCN__
  DEVICE Chunk chunk(int row) const {
    if constexpr (ALONG_K) {
      return bit_cast<Chunk>(pieces[row]);
    } else {  // transposed, a pair of words at a time
      static_assert(ROWS % 2 == 0, "a word holds two rows");
      const auto words = bit_cast<Vector<uint32_t, ROWS * CHUNK / 2>>(pieces);
      Vector<uint32_t, CHUNK / 2> result;
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) {
        const uint32_t even = words[i * ROWS + row / 2], odd = words[i * ROWS + (ROWS + row) / 2];
        result[i] = __builtin_amdgcn_perm(odd, even, row % 2 ? 0x07060302 : 0x05040100);
      }
      return bit_cast<Chunk>(result);
    }
  }
#endif
};

}  // namespace inductor_rocm
