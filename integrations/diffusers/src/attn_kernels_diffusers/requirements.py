"""pip cannot require mosaic-kernels, which is on no package index. So importing this does."""

from importlib import import_module
from importlib.util import find_spec

from packaging.version import Version

_LEAST = "0.13"
_found = import_module("mosaic_kernels").__version__ if find_spec("mosaic_kernels") else None

if _found is None or Version(_found) < Version(_LEAST):
    raise ImportError(
        f"attn-kernels-diffusers needs mosaic-kernels {_LEAST} or later, but found "
        f"{_found or 'none'}. In a clone of the repository, run: pip install ./packages/mosaic"
    )
