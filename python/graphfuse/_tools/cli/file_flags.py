"""The flags that say what a graph's file cannot."""

import argparse

from ..files.edges import Reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a file", "A message names the one that is needed.")
    add = group.add_argument
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row has names")
    add(
        "--columns",
        nargs="+",
        metavar="COLUMN",
        help="the source, the target and any weight, by name or by number from 1",
    )
    add("--bipartite", action="store_true", help="sources and targets are different nodes")
    add = group.add_mutually_exclusive_group().add_argument
    add("--directed", action="store_true", default=None, help="keep the edges as they are listed")
    add("--undirected", action="store_false", dest="directed", help="add any missing reverse edge")


def reading(args: argparse.Namespace) -> Reading:
    if args.columns and len(args.columns) not in (2, 3):
        raise ValueError(f"--columns takes SOURCE TARGET [WEIGHT], got {' '.join(args.columns)}")
    return Reading(args.header, args.columns and tuple(args.columns), args.bipartite, args.directed)
