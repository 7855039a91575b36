"""Pickles written by version 0.1.0 name the public functions by this module."""

from . import gcn_plus, gcn_plus_resnorm, gcn_plus_step, node_stats, propagate, resnorm

__all__ = ["gcn_plus", "gcn_plus_resnorm", "gcn_plus_step", "node_stats", "propagate", "resnorm"]
