"""For launchers that take a module: `torchrun -m ctx2lora`, `accelerate launch -m ctx2lora`."""

import sys

from ctx2lora.cli import run

if __name__ == "__main__":
    sys.exit(run())
