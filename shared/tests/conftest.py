from attn_kernels_shared.pytest_hooks import *  # noqa: F403
