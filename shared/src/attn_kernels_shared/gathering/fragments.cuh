// Working on a warp group's wgmma accumulator lane by lane.
//
// TileLang would write it to global memory 4 or 8 bytes at a time, and has no way to trade values
// between lanes first, or to skip a step for one warp. In the accumulator, lane l of warp w holds rows
// 16w + l/4 and that plus 8; its value 4j + 2·half + e is in column 8j + 2·(l%4) + e.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace fragments {

// Lanes `distance` apart exchange the lower lane's `high` for the upper lane's `low`.
template <typename Value>
__device__ __forceinline__ void trade(Value &low, Value &high, int distance) {
  const bool upper = threadIdx.x & distance;
  const Value received = __shfl_xor_sync(0xffffffff, upper ? low : high, distance);
  low = upper ? received : low;
  high = upper ? high : received;
}

template <typename Half> __device__ __forceinline__ unsigned pack(float first, float second) {
  unsigned pair;
  if constexpr (std::is_same_v<Half, half_t>)
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  else
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

// Round a [64, COLUMNS] accumulator and store its first `rows` rows, 16 bytes a lane.
template <int COLUMNS, int STRIDE, typename Half>
__device__ __forceinline__ void store(Half *destination, const float *values, int rows) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  destination += row * STRIDE + threadIdx.x % 4 * 8;
#pragma unroll
  for (int group = 0; group < COLUMNS / 32; ++group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float *v = values + 16 * group + 2 * half;
      uint4 x = {pack<Half>(v[0], v[1]), pack<Half>(v[4], v[5]), pack<Half>(v[8], v[9]),
                 pack<Half>(v[12], v[13])};
      trade(x.x, x.y, 1), trade(x.z, x.w, 1), trade(x.x, x.z, 2), trade(x.y, x.w, 2);
      // Predicated: a branch here would keep one store's trades from overlapping the next's.
      asm volatile("{ .reg .pred valid; setp.lt.s32 valid, %5, %6;"
                   "@valid st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(
                       destination + 8 * half * STRIDE + 32 * group),
                   "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(row + 8 * half), "r"(rows));
    }
  }
}

// Multiply this thread's two rows by their factors, unless all of the warp's are 1.
template <int COLUMNS>
__device__ __forceinline__ void rescale(float *values, const float *factors) {
  if (__any_sync(0xffffffff, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i)
      values[i] *= factors[i / 2 % 2];
  }
}

// Reduce each of this thread's two rows over its own columns alone.
template <int COLUMNS, bool SUM>
__device__ __forceinline__ void within_lane(float *results, const float *values) {
  float parts[4] = {values[0], values[1], values[2], values[3]};
#pragma unroll
  for (int i = 4; i < COLUMNS / 2; ++i)
    parts[i % 4] = SUM ? parts[i % 4] + values[i] : fmaxf(parts[i % 4], values[i]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float *pair = parts + 2 * half;
    results[half] = SUM ? pair[0] + pair[1] : fmaxf(pair[0], pair[1]);
  }
}

// Finish such reductions, among the four lanes that share the rows.
template <bool SUM> __device__ __forceinline__ void across_lanes(float *results) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float other = __shfl_xor_sync(0xffffffff, results[i % 2], 1 + i / 2);
    results[i % 2] = SUM ? results[i % 2] + other : fmaxf(results[i % 2], other);
  }
}

__device__ __forceinline__ bool any_positive(const float *by_row) {
  return __any_sync(0xffffffff, by_row[0] > 0 || by_row[1] > 0);
}

// Which of a tile's 64 rows a thread's `target`-th reduction in `scatter` goes to.
__device__ __forceinline__ int scatter_row(int target) {
  return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 8 * 2 + target / 2 * 8 + target % 2;
}

// Add a [64, COLUMNS] accumulator into the rows of `destination` that `targets` names (-1 for none),
// or store it there.
//
// L2 adds fastest when eight neighbouring lanes cover one 128-byte line. To get there with one
// trade, each run of 16 channels lands shuffled: channel 8j + 2c + e goes to place 4c + 2j + e.
template <int COLUMNS, int STRIDE, bool ADD, typename Value>
__device__ __forceinline__ void scatter(Value *destination, const float *values,
                                        const int *targets) {
  destination += threadIdx.x % 8 * 4;
#pragma unroll
  for (int line = 0; line < COLUMNS / 32; ++line) {
    float x[4][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *v = values + 16 * line + 2 * half + i / 2 * 4 + i % 2;
        x[2 * half][i] = v[0], x[2 * half + 1][i] = v[8];
        trade(x[2 * half][i], x[2 * half + 1][i], 4);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Value *place = destination + static_cast<long long>(targets[i]) * STRIDE + 32 * line;
      if constexpr (ADD) {
        asm volatile("{ .reg .pred valid; setp.ge.s32 valid, %5, 0;"
                     "@valid red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(place),
                     "f"(x[i][0]), "f"(x[i][1]), "f"(x[i][2]), "f"(x[i][3]), "r"(targets[i]));
      } else if constexpr (std::is_same_v<Value, float>) {
        asm volatile("{ .reg .pred valid; setp.ge.s32 valid, %5, 0;"
                     "@valid st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(place),
                     "f"(x[i][0]), "f"(x[i][1]), "f"(x[i][2]), "f"(x[i][3]), "r"(targets[i]));
      } else {
        asm volatile("{ .reg .pred valid; setp.ge.s32 valid, %3, 0;"
                     "@valid st.global.v2.b32 [%0], {%1, %2}; }" ::"l"(place),
                     "r"(pack<Value>(x[i][0], x[i][1])), "r"(pack<Value>(x[i][2], x[i][3])),
                     "r"(targets[i]));
      }
    }
  }
}

__device__ __forceinline__ void prefetch(const void *source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

} // namespace fragments
