// One row's best keys by `radix.cuh`, and the softmax of their scores.
//
// The search reads a row three times. So a long row is first cut down to a shortlist in shared memory,
// in one pass, by a threshold that a sample suggests. The result is exact whenever the shortlist has
// at least topk elements and did not overflow. Otherwise the threshold is corrected once, and if that
// fails too, the whole row is searched.

#include <cuda_pipeline_primitives.h>

namespace selection {

constexpr int SHORTLIST = CHUNK, MARGIN = SHORTLIST / 4, LONG_ROW = 3 * CHUNK;

__device__ __forceinline__ unsigned key_of(float score) {
  unsigned bits = __float_as_uint(score);
  bits = bits == 0x80000000u ? 0 : bits; // -0.0 ties with 0.0
  return bits ^ (static_cast<unsigned>(static_cast<int>(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float score_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

// One in every `stride` runs of four scores, of which the first `skipped` are not the row's. Rows are
// padded to a multiple of four, so a load that starts inside one stays inside.
struct Scores {
  const float *values;
  int count, skipped, stride;

  __device__ __forceinline__ int index(int at) const { return at; }

  __device__ __forceinline__ void read(float4 *x, int chunk) const {
#pragma unroll
    for (int i = 0; i < PER_THREAD; i += 4) {
      const int at = position(chunk, i);
      x[i / 4] = at < count ? *reinterpret_cast<const float4 *>(values + at * stride) : float4{};
    }
  }

  __device__ __forceinline__ void load(unsigned *keys, int chunk) const {
    float4 x[PER_THREAD / 4];
    read(x, chunk);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      keys[i] = key_of(reinterpret_cast<const float *>(x)[i]);
    if (chunk == 0 || chunk + CHUNK > count) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i)
        keys[i] = position(chunk, i) >= skipped && position(chunk, i) < count ? keys[i] : 0;
    }
  }
};

// Each warp fills a part of its own, in an order that repeats. The rest are keys of 0.
struct Shortlist {
  static constexpr int count = SHORTLIST, PART = SHORTLIST / WARPS;
  unsigned *keys;
  int *indices;

  __device__ __forceinline__ int index(int at) const { return indices[at]; }

  __device__ __forceinline__ void load(unsigned *own, int) const {
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      own[i] = keys[position(0, i)];
  }
};

// List about `aim` of a row's best, and return how many passed, or minus that if a part overflowed.
// This pass is most of the work, so it compares the scores as they are, and has no barrier.
__device__ __forceinline__ int fill(Shortlist list, Scores row, int aim, Workspace &shared) {
  const int stride = row.count > 16 * CHUNK ? 32 : 16;
  const Scores sample{row.values, row.count / stride / 4 * 4, row.skipped, stride};
  int wanted = max(aim / stride, 1), found = sample.count;
  const unsigned least = search<false>(sample, 0, wanted, found, shared);
  // Many scores may tie with the least, as ReLU's zeros do. Only the earlier of those are wanted.
  const int ties_end = wanted < found ? 1ll * row.count * wanted / found : row.count;
  const float with_ties = score_of(least), without_ties = score_of(least + 1);

  const int lane = threadIdx.x % 32, part = threadIdx.x / 32 * Shortlist::PART;
  int listed = 0;
  for (int chunk = 0; chunk < row.count; chunk += CHUNK) {
    float4 x[PER_THREAD / 4];
    row.read(x, chunk);
    unsigned passed = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const float bar = position(chunk, i / 4 * 4) < ties_end ? with_ties : without_ties;
      // In C++ this would flush the bar just above 0 to 0, and so pass all of ReLU's zeros.
      asm("{ .reg .pred p; setp.geu.f32 p, %1, %2; @p or.b32 %0, %0, %3; }"
          : "+r"(passed)
          : "f"(reinterpret_cast<const float *>(x)[i]), "f"(bar), "r"(1 << i));
    }
    if (chunk == 0 || chunk + CHUNK > row.count) {
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i)
        passed &= ~((position(chunk, i) < row.skipped || position(chunk, i) >= row.count) << i);
    }
    const int through = sum_through_lane(__popc(passed));
    int place = listed + through - __popc(passed);
    listed += __shfl_sync(0xffffffff, through, 31);
    // The scores are copied now, since by the row's end they have left the caches.
    for (; passed != 0 && place < Shortlist::PART; passed &= passed - 1, ++place) {
      const int at = list.indices[part + place] = position(chunk, __ffs(passed) - 1);
      __pipeline_memcpy_async(&list.keys[part + place], &row.values[at], 4);
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
#pragma unroll
  for (int place = lane; place < Shortlist::PART; place += 32)
    list.keys[part + place] = place < listed ? key_of(__uint_as_float(list.keys[part + place])) : 0;
  int total;
  scan(lane > 0 ? 0 : listed, total, shared.partial[1]);
  return __syncthreads_or(listed > Shortlist::PART) ? -total : total;
}

// Whether the shortlist could be made to hold a row's best `topk`.
__device__ __forceinline__ bool shorten(Shortlist list, Scores row, int topk, Workspace &shared) {
  int aim = topk + MARGIN;
#pragma unroll 1
  for (int attempt = 0; attempt < 2; ++attempt) {
    const int passed = fill(list, row, aim, shared);
    if (passed >= topk)
      return true;
    aim = aim * (topk + MARGIN / 2) / max(abs(passed), MARGIN / 2);
  }
  return false;
}

template <typename Combine>
__device__ __forceinline__ float reduce(float value, int *partial, Combine combine) {
#pragma unroll
  for (int step = 16; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
  if (threadIdx.x % 32 == 0)
    partial[threadIdx.x / 32] = __float_as_int(value);
  __syncthreads();
  value = __int_as_float(partial[0]);
#pragma unroll
  for (int other = 1; other < WARPS; ++other)
    value = combine(value, __int_as_float(partial[other]));
  return value;
}

// `memory` holds a Workspace, in its first BINS + 32 words, and then 2 * max(topk, SHORTLIST) more.
__device__ __forceinline__ void select(const float *scores, int start, int end, int topk,
                                       int *indices, float *probs, int *memory) {
  Workspace &shared = *reinterpret_cast<Workspace *>(memory);
  const int skipped = start % 4;
  const Scores row{scores + start - skipped, end > start ? end - start + skipped : 0, skipped, 1};
  Shortlist list{reinterpret_cast<unsigned *>(memory + BINS + 32), memory + BINS + 32 + SHORTLIST};
  const bool is_exact =
      row.count >= LONG_ROW && topk <= SHORTLIST / 2 && shorten(list, row, topk, shared);

  // These overwrite the shortlist's keys, but only once all of them are in registers.
  int2 *chosen = reinterpret_cast<int2 *>(list.keys); // index, key
  const auto take = [&](int place, int at, unsigned key) {
    chosen[place] = {at - skipped, static_cast<int>(key)};
  };
  const int taken = is_exact ? choose(list, topk, shared, take) : choose(row, topk, shared, take);
  __syncthreads();

  float largest = -INFINITY;
  for (int slot = threadIdx.x; slot < taken; slot += THREADS)
    largest = fmaxf(largest, score_of(chosen[slot].y));
  largest = reduce(largest, shared.partial[0], [](float a, float b) { return fmaxf(a, b); });
  float sum = 0;
  for (int slot = threadIdx.x; slot < taken; slot += THREADS)
    sum += expf(score_of(chosen[slot].y) - largest);
  sum = reduce(sum, shared.partial[1], [](float a, float b) { return a + b; });
  for (int slot = threadIdx.x; slot < topk; slot += THREADS) {
    const int2 entry = chosen[slot];
    indices[slot] = slot < taken ? entry.x : -1;
    probs[slot] = slot < taken ? expf(score_of(entry.y) - largest) / sum : 0;
  }
}

} // namespace selection
