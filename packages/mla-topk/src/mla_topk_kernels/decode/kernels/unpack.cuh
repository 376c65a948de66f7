// Turning FP8 cache rows into a bf16 tile, half of the 512 values at a time.
//
// Eight lanes share a row, and a thread serves four rows, as in a gather of 16-bit rows. A half waits
// in the registers from `fetch` until `unpack`, because shared memory has no room for it.

namespace latents {

constexpr int ROW_BYTES = 656, SCALES_AT = 512;
constexpr int PANEL = 64 * 128, SIXTEEN_ROWS = 16 * 128; // bytes, in the tile

// SLOTS_IN_PAGE, and the GAP in bytes between two pages, are defined before this file.
__device__ __forceinline__ const unsigned char *row_at(const unsigned char *cache, int row) {
  return cache + 1ll * row * ROW_BYTES + row / int(SLOTS_IN_PAGE) * GAP;
}

// Bring the rows into L2. The eight lanes touch every line of one.
__device__ __forceinline__ void prefetch(const unsigned char *cache, const int *rows) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row_at(cache, max(rows[i], 0)) +
                                                  threadIdx.x % 8 * ((ROW_BYTES - 1) / 7)));
}

// Start reading 32 words of values and then one scale, a different one in each of the eight lanes.
// An ignored row reads row 0, under a scale of 0.
template <int HALF>
__device__ __forceinline__ void fetch(unsigned *raw, const unsigned char *cache, const int *rows) {
  const int lane = threadIdx.x % 8;
  int scaled_row = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned char *source = row_at(cache, max(rows[i], 0)) + 16 * lane;
    scaled_row += (lane / 2 == i) * rows[i]; // indexing would move `rows` out of the registers
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      unsigned *x = raw + 8 * i + 4 * group;
      asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "l"(source + 256 * HALF + 128 * group));
    }
  }
  asm volatile("{ .reg .pred valid; setp.ge.s32 valid, %2, 0; mov.u32 %0, 0;"
               "@valid ld.global.nc.u32 %0, [%1]; }"
               : "=&r"(raw[32])
               : "l"(row_at(cache, scaled_row) + SCALES_AT + 8 * HALF + lane % 2 * 4),
                 "r"(scaled_row));
}

// Wait for a `fetch`, by rounding its scale to bf16. A warp can wait only for all its reads at once,
// so this must come before the next one starts.
__device__ __forceinline__ void arrive(unsigned *raw) {
  asm volatile("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(raw[32]) : "f"(__uint_as_float(raw[32])));
}

// Two of a word's e4m3 values, times the scale, in bf16.
//
// Moved into bf16's fields, they are 2^120 times too small, and never NaN. That costs less than
// Hopper's conversion, which goes through fp16 and fp32.
template <bool UPPER> __device__ __forceinline__ unsigned scaled_pair(unsigned word, unsigned scale) {
  unsigned pair;
  asm("{ .reg .b32 x;"
      "prmt.b32 x, %1, 0, %3; shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0;" // prmt extends the signs
      "mul.rn.bf16x2 x, x, %4; mul.rn.bf16x2 %0, x, %2; }"
      : "=r"(pair)
      : "r"(word), "r"(scale), "n"(UPPER ? 0xb3a2 : 0x9180), "r"(0x7b807b80));
  return pair;
}

// `destination` is where this thread's first 16 bytes of the tile go.
template <int HALF> __device__ __forceinline__ void unpack(void *destination, const unsigned *raw) {
  // Lanes 4 to 7 store their two pieces in the other order, or they would hit the same banks.
  const bool swapped = threadIdx.x & 4;
  const unsigned address = __cvta_generic_to_shared(destination) ^ (swapped ? 16 : 0);
#pragma unroll
  for (int i = 0; i < 8; ++i) { // a row, and a group of 128 values
    const unsigned scale = __shfl_sync(0xffffffff, raw[32], i, 8);
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const unsigned *x = raw + 4 * i + 2 * piece, *other = raw + 4 * i + 2 * (1 - piece);
      const unsigned a = swapped ? other[0] : x[0], b = swapped ? other[1] : x[1];
      const int offset = i / 2 * SIXTEEN_ROWS + (4 * HALF + i % 2 * 2) * PANEL;
      asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"((address ^ 16 * piece) + offset),
                   "r"(scaled_pair<false>(a, scale)), "r"(scaled_pair<true>(a, scale)),
                   "r"(scaled_pair<false>(b, scale)), "r"(scaled_pair<true>(b, scale))
                   : "memory");
    }
  }
}

} // namespace latents
