"""Runs a ctx2lora command on the stand-in."""

import os
import sys

# Triton reads this when a kernel is defined, and it defines some of its own on import.
os.environ["TRITON_INTERPRET"] = "1"

import interpreter

import stand_in
from ctx2lora.cli import main

interpreter.install()
stand_in.install()
sys.exit(main())
