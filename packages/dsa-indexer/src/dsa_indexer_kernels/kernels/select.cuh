// One row's best keys by `radix.cuh`, and the softmax of their scores.

namespace selection {

__device__ __forceinline__ unsigned key_of(float score) {
  unsigned bits = __float_as_uint(score);
  bits = bits == 0x80000000u ? 0 : bits; // -0.0 ties with 0.0
  return bits ^ (static_cast<unsigned>(static_cast<int>(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float score_of(unsigned key) {
  return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

// Rows are padded to a multiple of four, so a load that starts inside one stays inside.
struct Scores {
  const float *values;
  int count;

  __device__ __forceinline__ void load(unsigned *keys, int chunk) const {
#pragma unroll
    for (int i = 0; i < PER_THREAD; i += 4) {
      const int at = position(chunk, i);
      const float4 x = at < count ? *reinterpret_cast<const float4 *>(values + at) : float4{};
      const float four[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        keys[i + j] = at + j < count ? key_of(four[j]) : 0;
    }
  }
};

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

// `memory` holds a Workspace, in its first BINS + 32 words, and then at least 2 * topk more.
__device__ __forceinline__ void select(const float *row, int count, int topk, int *indices,
                                       float *probs, int *memory) {
  Workspace &shared = *reinterpret_cast<Workspace *>(memory);
  int2 *chosen = reinterpret_cast<int2 *>(memory + BINS + 32); // index, key
  const int taken = choose(Scores{row, count}, topk, shared, [&](int place, int at, unsigned key) {
    chosen[place] = {at, static_cast<int>(key)};
  });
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
