"""Decoding on paged latent caches, in 16 bits or in FlashMLA's FP8 layout."""
