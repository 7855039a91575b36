"""Every choice that decides a training result, and its defaults."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from graphfuse.models import NORMS

PLANETOID = ("Cora", "CiteSeer", "PubMed")
_OGB_SETS = ("ogbn-arxiv", "ogbn-proteins")
DATASETS = (*PLANETOID, "Physics", *_OGB_SETS)

# The ResNorm paper's search space.
GRID = {"dropout": (0.3, 0.5, 0.7), "e": (0.1, 0.3, 0.5, 0.7), "gamma": (0.1, 0.3, 0.5, 0.7)}

# What each model reads, beyond the settings that all of them do.
MODEL_OPTIONS = {
    "gcn-plus": ("K", "alpha", "repulsion", "normalization", "every_step"),
    "gcn-star": ("layers", "alpha", "repulsion"),
    "appnp": ("K", "alpha"),
    "gcn": ("layers",),
    "sage": ("layers",),
    "gatv2": ("layers", "heads", "attention_dropout"),
}


def _setting(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Settings:
    """Each field is also a flag of ``graphfuse train``."""

    dataset: str = _setting("Cora", f"{', '.join(DATASETS)}, or a file of your own")
    split: str = _setting("public", "the data set's own, or one per seed", ("public", "random"))
    row_normalize: bool = _setting(True, "scale each node's features to unit L1 norm")
    model: str = _setting("gcn-plus", "model", tuple(MODEL_OPTIONS))
    norm: str = _setting("none", "normalisation of each layer's output", NORMS)
    hidden: int = _setting(64, "hidden width")
    layers: int = _setting(2, "depth of gcn, gcn-star, sage and gatv2")
    K: int = _setting(16, "propagation steps of gcn-plus and appnp")
    alpha: float = _setting(9.0, "smoothing weight; the teleport probability is 1 / (1 + alpha)")
    repulsion: float = _setting(0.5, "the GCN+ paper's beta times the number of nodes, in [0, 1)")
    normalization: str = _setting("sym", "scaling of gcn-plus's adjacency", ("sym", "rw"))
    every_step: bool = _setting(False, "apply ResNorm after every step of gcn-plus")
    e: float = _setting(0.1, "ResNorm's e, in [0, 1]")
    gamma: float = _setting(0.5, "ResNorm's gamma, in [0, 1]")
    dropout: float = _setting(0.7, "dropout before each linear layer")
    lr: float = _setting(0.01, "Adam's learning rate")
    weight_decay: float = _setting(5e-4, "L2 penalty on all parameters")
    input_decay: float = _setting(0.0, "further L2 penalty on the first layer's weights")
    epochs: int = _setting(600, "most epochs in a run")
    patience: int = _setting(100, "epochs without a new checkpoint before a run stops")
    checkpoint: str = _setting(
        "loss", "keep the epoch of least validation loss, or of best score", ("loss", "score")
    )
    heads: int = _setting(1, "attention heads of gatv2, which share the hidden width")
    attention_dropout: float = _setting(0.0, "dropout of gatv2's attention weights")
    standardize: bool = _setting(False, "bring every feature to the same scale over the nodes")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, choices = getattr(self, spec.name), spec.metadata["choices"]
            if choices and value not in choices:
                raise ValueError(f"{spec.name} must be one of {', '.join(choices)}; got {value!r}")
            if spec.type is not str and not 0 <= value < math.inf:
                raise ValueError(f"{spec.name} must be finite and not negative, got {value}")
        for name in ("hidden", "layers", "heads", "lr", "epochs", "patience"):
            if getattr(self, name) == 0:
                raise ValueError(f"{name} must be positive, got 0")
        if self.dataset == "Physics" and self.split == "public":
            raise ValueError("Physics has no public split; use the random one")
        if self.dataset in _OGB_SETS and self.split == "random":
            raise ValueError(f"{self.dataset} has only its public split")

    @property
    def is_file(self) -> bool:
        return self.dataset not in DATASETS

    def uses(self, name: str) -> bool:
        """Whether the named setting has any effect on this model."""
        if name in ("e", "gamma"):
            return "resnorm" in self.norm
        specific = any(name in options for options in MODEL_OPTIONS.values())
        return not specific or name in MODEL_OPTIONS[self.model]


_OGB = {"row_normalize": False, "hidden": 256, "weight_decay": 0.0, "checkpoint": "score"}
_FILE = {"row_normalize": False, "standardize": True, "dropout": 0.2, "checkpoint": "score"}

# (dataset, model, norm) -> defaults. None matches anything, and later entries win.
_DEFAULTS: dict[tuple[str, str | None, str | None], dict[str, Any]] = {
    ("Cora", "gcn-plus", None): {"dropout": 0.8},
    ("CiteSeer", "gcn-plus", None): {"dropout": 0.5},
    ("CiteSeer", "appnp", "resnorm"): {"e": 0.3},
    ("PubMed", None, None): {"dropout": 0.5},
    ("Physics", None, None): {"split": "random", "dropout": 0.5, "weight_decay": 0.0},
    ("ogbn-arxiv", None, None): {**_OGB, "dropout": 0.2, "epochs": 1500},
    ("ogbn-proteins", None, None): {**_OGB, "dropout": 0.0, "epochs": 1500},
}

# The points of GRID that `bench/paper_tables.py --search` chose, by layers or K. Each serves the
# depths above half of its own, unless a deeper one does.
_SEARCHED: dict[tuple[str, ...], dict[int, tuple[float, ...]]] = {
    ("Cora", "gcn", "resnorm"): {2: (0.5, 0.3, 0.3), 4: (0.5, 0.7, 0.7), 8: (0.5, 0.7, 0.1)},
    ("Cora", "sage", "resnorm"): {2: (0.7, 0.1, 0.7), 4: (0.5, 0.7, 0.5), 8: (0.3, 0.7, 0.3)},
    ("Cora", "gatv2", "resnorm"): {2: (0.7, 0.5, 0.7), 4: (0.5, 0.5, 0.7), 8: (0.3, 0.7, 0.1)},
    ("Cora", "gcn", "pairnorm"): {16: (0.3,)},
    ("Cora", "gcn", "pairnorm-resnorm"): {16: (0.3, 0.1, 0.3)},
    ("Cora", "appnp", "none"): {16: (0.5,)},
    ("Cora", "appnp", "resnorm"): {16: (0.7, 0.1, 0.7)},
    ("CiteSeer", "gcn", "resnorm"): {2: (0.3, 0.3, 0.3), 4: (0.5, 0.7, 0.1), 8: (0.3, 0.7, 0.3)},
    ("CiteSeer", "sage", "resnorm"): {2: (0.3, 0.3, 0.3), 4: (0.7, 0.1, 0.5), 8: (0.3, 0.1, 0.5)},
    ("CiteSeer", "gatv2", "resnorm"): {2: (0.5, 0.3, 0.3), 4: (0.5, 0.7, 0.1), 8: (0.3, 0.7, 0.1)},
    ("CiteSeer", "gcn", "pairnorm"): {16: (0.3,)},
    ("CiteSeer", "gcn", "pairnorm-resnorm"): {16: (0.5, 0.3, 0.3)},
    ("CiteSeer", "appnp", "none"): {16: (0.7,)},
    ("CiteSeer", "appnp", "resnorm"): {16: (0.7, 0.3, 0.3)},
}


def with_defaults(**given: Any) -> Settings:
    """The given settings, completed by the defaults for their data set, model, norm and depth."""
    case = [given.get(name, getattr(Settings, name)) for name in ("dataset", "model", "norm")]
    defaults: dict[str, Any] = {} if case[0] in DATASETS else dict(_FILE)
    for pattern, values in _DEFAULTS.items():
        if all(wanted in (None, actual) for wanted, actual in zip(pattern, case, strict=True)):
            defaults |= values
    by_depth = "K" if case[1] == "appnp" else "layers"
    for depth, point in _SEARCHED.get(tuple(case), {}).items():
        if 2 * given.get(by_depth, getattr(Settings, by_depth)) > depth:
            defaults |= zip(GRID, point, strict=False)
    settings = Settings(**defaults | given)
    if unused := [name for name in given if not settings.uses(name)]:
        raise ValueError(
            f"{', '.join(unused)} would have no effect on model {settings.model} "
            f"with norm {settings.norm}"
        )
    return settings
