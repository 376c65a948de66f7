"""TileLang building blocks for kernels in which each query gathers its own rows of keys."""

from ..runtime.card import naming_the_cache_folder

with naming_the_cache_folder("TileLang", "TILELANG_CACHE_DIR"):
    import tilelang  # noqa: F401 (importing it makes that folder)
