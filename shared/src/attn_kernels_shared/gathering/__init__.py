"""TileLang building blocks for kernels in which each query gathers its own rows of keys."""
