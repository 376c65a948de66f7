// Copying a row's chunks with one address and constant offsets.
//
// TileLang's own cp.async works out a 64-bit address and a source size for every 16 bytes, about
// 20 instructions each. That kept a loading warp group busier than the tensor cores.

// Copy 16 bytes of each of CHUNKS 128-byte chunks from the `first` on, or write zeros. In shared
// memory the chunks of a row lie PANEL bytes apart.
template <int CHUNKS, int PANEL>
__device__ __forceinline__ void copy_chunks(void *destination, const void *source, int first,
                                            bool valid) {
  const unsigned address = __cvta_generic_to_shared(destination);
  asm("" : "+l"(source)); // stops the compiler from folding the offsets into its arithmetic
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk)
    asm volatile("{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0;"
                 "cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::"r"(address + chunk * PANEL),
                 "l"(static_cast<const char *>(source) + 128 * (first + chunk)),
                 "r"(unsigned(valid)));
}
