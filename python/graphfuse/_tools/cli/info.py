"""graphfuse info"""

import argparse
import platform

import torch

import graphfuse as gf


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"graphfuse {gf.__version__}, {versions}\n{gf.describe_backends()}")
    return 0
