"""What every launch of one call is told."""

from typing import Any

from torch import Tensor

from graphfuse._core.tensors import compute_dtype
from graphfuse._ops.attention.spec import Inputs, Settings

from ..core import runtime
from ..core.config import padded_width
from ..dropout.epilogue import mask_arguments
from ..graph.layout import Csr
from .config import Heads, HeadTile, head_tile


class Problem:
    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        value, kind, self.device = inputs.value, settings.kind, inputs.value.device
        _, self.heads, self.width = value.shape
        self.inputs, self.settings, self.wide = inputs, settings, compute_dtype(value.dtype)
        self.padded = padded_width(self.width, value.element_size())
        features = 0 if inputs.edge_proj is None else inputs.edge_proj.shape[0]
        self._sizes = Heads(self.heads, self.width, value.element_size(), features, kind != "gat")

        # edge_attr is too large to copy, and gat's scores have no columns.
        for_vectors = ["value"] if kind == "gat" else set(Inputs._fields) - {"edge_attr"}
        tensors = {
            name: runtime.aligned(x, self.padded) if name in for_vectors and x is not None else x
            for name, x in inputs._asdict().items()
        }
        edge_mask = mask_arguments(settings.edge_dropout, settings.edge_seed, self.device)
        self._shared = {
            **tensors,
            **mask_arguments(settings.dropout, settings.seed, self.device),
            **{f"edge_{name}": x for name, x in edge_mask.items()},
            "factor": settings.factor,
            "KIND": kind,
            "HEADS": self.heads,
            "WIDTH": self.width,
            "PADDED": self.padded,
            "FEATURES": features,
        }

    def tile(self, num_rows: int, num_gathered: int = 0) -> HeadTile:
        return head_tile(self._sizes, num_rows, num_gathered, runtime.tuning_on(self.device))

    def empty(self, *shape: int) -> Tensor:
        return self.inputs.value.new_empty(shape, dtype=self.wide)

    def layout_arguments(self, layout: Csr, has_scores: bool) -> dict[str, Tensor | bool | None]:
        """Where the edges stood in the caller's list is read only if something depends on it."""
        optional = (self.inputs.edge_attr, self.settings.seed, self.settings.edge_seed)
        needs_ids = has_scores or any(x is not None for x in optional)
        ids = layout.edge_ids if needs_ids else None
        return {"edge_ids": ids, "HAS_GIANT_HUB": layout.has_giant_hub}

    def launch(self, kernel: Any, grid: tuple[int, int], tile: HeadTile, **own: Any) -> None:
        """A kernel gets those of the arguments that it names, and None for its other pointers."""
        known = self._shared | {"COLUMNS": tile.columns, "HELD": tile.held} | own
        arguments = {name: known.get(name) for name in kernel.arg_names}
        runtime.launch(kernel, grid, self.device, **arguments, **tile.options)

    def stream(self, kernel: Any, count: int, **own: Any) -> None:
        """Launches a kernel with a lane for each head of `count` nodes or edges."""
        if count:
            tile, num_lanes = self.tile(count), count * self.heads
            lanes = tile.lanes // tile.ways if runtime.tuning_on(self.device).fit else tile.lanes
            programs = min(-(-num_lanes // lanes), runtime.tuning_on(self.device).head_programs)
            self.launch(kernel, (programs, 1), tile, num_lanes=num_lanes, LANES=lanes, **own)
