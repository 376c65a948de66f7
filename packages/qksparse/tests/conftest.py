from qksparse_kernels._shared.dev.pytest_hooks import *  # noqa: F403
