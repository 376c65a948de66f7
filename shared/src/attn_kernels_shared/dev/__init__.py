"""Test helpers, compiling without a GPU, and the benchmark harness. No op imports these."""
