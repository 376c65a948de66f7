// Exact top-k of one row of fp32 scores by one block, and the softmax of the chosen.
//
// This is thread-level work on shared histograms, with no tile in it, so it is written in CUDA.
// An element's rank is the pair (its score's bits in an unsigned order, its index inverted), so no
// two are equal and ties go to the earlier key. A radix search finds the k-th largest pair digit by
// digit, and stops as soon as a whole bucket is taken: mostly after two digits.

namespace selection {

constexpr int THREADS = 256, WARPS = THREADS / 32, BINS = 2048, PER_THREAD = 16;
constexpr int CHUNK = THREADS * PER_THREAD;

struct Workspace {
  int histogram[BINS];
  int partial[2][WARPS]; // used in turn, so that one barrier a reduction is enough
  int digit, wanted, found;
};

__device__ __forceinline__ unsigned ordered(float score) {
  unsigned bits = __float_as_uint(score);
  bits = bits == 0x80000000u ? 0 : bits; // -0.0 ties with 0.0
  return bits ^ (static_cast<unsigned>(static_cast<int>(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ int position(int chunk, int i) {
  return chunk + i / 4 * (4 * THREADS) + 4 * threadIdx.x + i % 4;
}

// Rows are padded to a multiple of four, so a load that starts inside one stays inside.
__device__ __forceinline__ void load(float *values, const float *row, int chunk, int count) {
#pragma unroll
  for (int i = 0; i < PER_THREAD; i += 4) {
    const int at = position(chunk, i);
    const float4 x = at < count ? *reinterpret_cast<const float4 *>(row + at) : float4{};
    values[i] = x.x, values[i + 1] = x.y, values[i + 2] = x.z, values[i + 3] = x.w;
  }
}

// The sum of `value` over the threads before this one, and over all.
__device__ __forceinline__ int scan(int value, int &total, int *partial) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int earlier = __shfl_up_sync(0xffffffff, sum, step);
    sum += lane >= step ? earlier : 0;
  }
  if (lane == 31)
    partial[warp] = sum;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    sum += other < warp ? partial[other] : 0;
    total += partial[other];
  }
  return sum - value;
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

// Settle one word of the threshold: the score's or, among the scores equal to `tie`, the index's.
// `wanted` of the `found` elements that match the threshold so far are still to be taken.
template <bool BY_INDEX>
__device__ __forceinline__ unsigned search(const float *row, int count, unsigned tie, int &wanted,
                                           int &found, Workspace &shared) {
  unsigned word = 0, settled = 0;
#pragma unroll 1
  for (int round = 0; round < 3 && wanted < found; ++round) {
    const int shift = max(21 - 11 * round, 0); // the last digit repeats one settled bit
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
      shared.histogram[bin] = 0;
    __syncthreads();
    for (int chunk = 0; chunk < count; chunk += CHUNK) {
      float values[PER_THREAD];
      load(values, row, chunk, count);
#pragma unroll
      for (int i = 0; i < PER_THREAD; ++i) {
        const unsigned key = ordered(values[i]), own = BY_INDEX ? ~position(chunk, i) : key;
        if (position(chunk, i) < count && (own & settled) == word && (!BY_INDEX || key == tie))
          atomicAdd(&shared.histogram[(own >> shift) % BINS], 1);
      }
    }
    __syncthreads();

    constexpr int SHARE = BINS / THREADS;
    const int top = BINS - 1 - SHARE * threadIdx.x;
    int sizes[SHARE], sum = 0, total;
#pragma unroll
    for (int i = 0; i < SHARE; ++i)
      sum += sizes[i] = shared.histogram[top - i];
    int above = scan(sum, total, shared.partial[0]);
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (above < wanted && wanted <= above + sizes[i])
        shared.digit = top - i, shared.wanted = wanted - above, shared.found = sizes[i];
      above += sizes[i];
    }
    __syncthreads();
    word |= static_cast<unsigned>(shared.digit) << shift;
    settled |= static_cast<unsigned>(BINS - 1) << shift;
    wanted = shared.wanted, found = shared.found;
  }
  return word;
}

// `memory` holds a Workspace, in its first BINS + 32 words, and then at least 2 * topk more.
__device__ __forceinline__ void select(const float *row, int count, int topk, int *indices,
                                       float *probs, int *memory) {
  Workspace &shared = *reinterpret_cast<Workspace *>(memory);
  int2 *chosen = reinterpret_cast<int2 *>(memory + BINS + 32); // index, score
  int wanted = topk, found = count;
  const unsigned score_word = search<false>(row, count, 0, wanted, found, shared);
  const unsigned index_word = search<true>(row, count, score_word, wanted, found, shared);
  const auto threshold = static_cast<unsigned long long>(score_word) << 32 | index_word;

  // Places come from a scan, not from atomics, so that the order repeats.
  int taken = 0, turn = 0;
  float largest = -INFINITY;
  for (int chunk = 0; chunk < count; chunk += CHUNK, turn ^= 1) {
    float values[PER_THREAD];
    load(values, row, chunk, count);
    unsigned take = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const unsigned at = position(chunk, i);
      const auto rank = static_cast<unsigned long long>(ordered(values[i])) << 32 | ~at;
      take |= static_cast<unsigned>(at < count && rank >= threshold) << i;
    }
    int total, place = taken + scan(__popc(take), total, shared.partial[turn]);
    taken += total;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      if (take >> i & 1) {
        chosen[place++] = {position(chunk, i), __float_as_int(values[i])};
        largest = fmaxf(largest, values[i]);
      }
  }

  largest = reduce(largest, shared.partial[turn], [](float a, float b) { return fmaxf(a, b); });
  float sum = 0;
  for (int slot = threadIdx.x; slot < taken; slot += THREADS)
    sum += expf(__int_as_float(chosen[slot].y) - largest);
  sum = reduce(sum, shared.partial[turn ^ 1], [](float a, float b) { return a + b; });
  for (int slot = threadIdx.x; slot < topk; slot += THREADS) {
    const int2 entry = chosen[slot];
    indices[slot] = slot < taken ? entry.x : -1;
    probs[slot] = slot < taken ? expf(__int_as_float(entry.y) - largest) / sum : 0;
  }
}

} // namespace selection
