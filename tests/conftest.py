import os

import torch

# Triton reads this when a kernel is defined, so it comes before any import of ours.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    try:
        import interpreter_bf16
    except ModuleNotFoundError:
        pass
    else:
        interpreter_bf16.install()
