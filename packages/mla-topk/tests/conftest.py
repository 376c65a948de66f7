from mla_topk_kernels._shared.pytest_hooks import *  # noqa: F403
