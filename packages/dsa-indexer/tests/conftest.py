from dsa_indexer_kernels._shared.pytest_hooks import *  # noqa: F403
