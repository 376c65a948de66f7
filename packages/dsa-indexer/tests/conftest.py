from dsa_indexer_kernels._shared.dev.pytest_hooks import *  # noqa: F403
