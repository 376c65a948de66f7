"""The small language model and its command line, which take the `demo` extra."""

from ._shared.demo.command import make_parser, run_demo
from ._shared.demo.model import Mixer

__all__ = ["Mixer", "make_parser", "run_demo"]
