"""Kernels and their launchers, which mirror the functions of `reference`.

write     quantises and stores
score     scores each query's pages
select    chooses among the scores, with several programs for a long row
"""

from ..._shared import gathering  # noqa: F401 (it must be the first to import TileLang)
from .select import topk
from .write import write

__all__ = ["topk", "write"]
