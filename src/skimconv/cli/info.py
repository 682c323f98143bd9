"""Show the CPU, vector width, threads, GPUs, kernel cache and versions."""

import argparse
import platform
from importlib import metadata

import numpy as np
import torch
from rich.console import Console

import skimconv as sc
from skimconv.backends import triton
from skimconv.cli.display import fact_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def run(args: argparse.Namespace, console: Console) -> None:
    from skimconv.backends.llvm import describe  # Loads LLVM, which `--help` does not need.

    installed = metadata.distributions(name="llvmlite")  # which may not import
    facts = {
        **describe(),
        **triton.describe(),
        "Threads": str(torch.get_num_threads()),
        "skimconv": sc.__version__,
        "PyTorch": torch.__version__,
        "llvmlite": next((each.version for each in installed), "none"),
        "NumPy": np.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    console.print(fact_table(facts))
