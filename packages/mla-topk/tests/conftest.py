from mla_topk_kernels._shared.dev.pytest_hooks import *  # noqa: F403
