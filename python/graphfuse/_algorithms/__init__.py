"""The forward and hand-derived backward passes, written once over the primitives."""
