from attn_kernels_shared.dev.pytest_hooks import *  # noqa: F403
