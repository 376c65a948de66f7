"""Tile sizes, and how the programs share out a row."""

from ..._shared.runtime.card import architecture
from ..._shared.runtime.sizes import ceil_div

KEYS = 64  # in a step of `score`
SCORE_WARPS = 4
SELECT_THREADS = 1024

FEWEST_STEPS = 2

_LONG_RUN = 16  # steps
_ONE_WAVE, _MOST_PROGRAMS = 4, 24  # for each multiprocessor


def score_stages() -> int:
    """On Hopper a step's page is read four steps ahead, and its keys two. Others have less room."""
    return 5 if architecture() == 90 else 2


def score_runs(tokens: int, longest: int, multiprocessors: int) -> int:
    """The programs that share one query's keys.

    One wave is the fastest for equal lengths. Long runs are cut further, so that others even out.
    """
    steps = ceil_div(longest, KEYS)
    runs = max(_ONE_WAVE * multiprocessors // tokens, steps // _LONG_RUN)
    return max(1, min(runs, _MOST_PROGRAMS * multiprocessors // tokens, steps // FEWEST_STEPS))


def select_parts(tokens: int, longest: int, topk: int, multiprocessors: int) -> int:
    """The programs that each choose among a part of one row, before one chooses among theirs.

    Both rounds read as much with √(longest/topk) parts. Two rounds pay only for long rows
    on an idle card.
    """
    parts = min(int((longest / max(topk, 512)) ** 0.5), multiprocessors // tokens)
    return parts if parts > 4 else 1
