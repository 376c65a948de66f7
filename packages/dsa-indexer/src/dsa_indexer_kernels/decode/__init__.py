"""Decoding on paged key caches, in 16 bits or in DeepGEMM's FP8 layout."""
