"""Full-batch training with early stopping."""

import copy
import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import tqdm

from graphfuse import metrics, models
from graphfuse.models import NodeClassifier

from .dataset import Dataset, Split
from .settings import MODEL_OPTIONS, Settings

_MODELS = {
    "gcn-plus": models.GCNPlus,
    "gcn-star": models.GCNStar,
    "appnp": models.APPNP,
    "gcn": models.GCN,
    "sage": models.GraphSAGE,
    "gatv2": models.GATv2,
}


class Diverged(ValueError):
    """The validation loss is no longer finite."""


@dataclass(frozen=True)
class Run:
    """One seed's result at its checkpoint. Scores are in percent, and epochs count from 1."""

    seed: int
    test: float
    valid: float
    valid_loss: float
    best_epoch: int
    epochs: int
    seconds: float


def build_model(settings: Settings, inputs: int, outputs: int) -> NodeClassifier:
    names = ("dropout", "norm", "e", "gamma", *MODEL_OPTIONS[settings.model])
    options = {name: getattr(settings, name) for name in names}
    if settings.model == "appnp" and 0 < settings.alpha < 1:  # only --teleport can give this
        options["teleport"] = 1 / (1 + options.pop("alpha"))
    return _MODELS[settings.model](inputs, settings.hidden, outputs, **options)


class Trainer:
    """Lays out the features and the graph once, for any number of seeds."""

    def __init__(self, dataset: Dataset, settings: Settings, device: torch.device) -> None:
        self.dataset, self.settings, self.device = dataset, settings, device
        x = _row_normalized(dataset.x) if settings.row_normalize else dataset.x
        x = _standardized(x) if settings.standardize else x
        self.x = (models.SparseFeatures(x) if x.is_sparse else x).to(device)
        self.y = dataset.y.to(device)
        self.graph = self._new_model().build_graph(dataset.edge_index.to(device), len(self.y))
        if dataset.edge_weight is not None:
            if settings.model == "gatv2":
                raise ValueError("gatv2 cannot use the edges' weights; pass --unweighted")
            self.graph = self.graph.with_weights(dataset.edge_weight.to(device))

    def with_settings(self, settings: Settings) -> "Trainer":
        """For settings that need the same features and the same graph."""
        other = copy.copy(self)
        other.settings = settings
        return other

    def split(self, seed: int) -> Split:
        """Where a data set has several of its own, the seeds take them in turn."""
        dataset, own = self.dataset, self.dataset.public_splits
        if self.settings.split == "public":
            split = own[seed % len(own)]
        else:
            make = dataset.proportional_split if self.settings.is_file else dataset.papers_split
            split = make(seed)
        for part, nodes in zip(("training", "validation", "test"), split, strict=True):
            y = dataset.y[nodes]
            if not len(y):
                raise ValueError(f"the split of seed {seed} has no labelled {part} nodes")
            if dataset.metric == "roc_auc" and not ((y == 0).any(0) & (y == 1).any(0)).any():
                raise ValueError(
                    f"ROC-AUC needs both a positive and a negative label, which the {part} nodes "
                    f"of seed {seed} lack"
                )
        return Split(*(ids.to(self.device) for ids in split))

    def fit(
        self, seed: int, split: Split | None = None, *, progress: bool = False
    ) -> tuple[Run, NodeClassifier]:
        """The result, and the model at its checkpoint in evaluation mode."""
        started, settings = time.perf_counter(), self.settings
        torch.manual_seed(seed)
        split, model = split or self.split(seed), self._new_model().to(self.device)
        optimizer = self._optimizer(model)
        best_cost, best_epoch, best_state = math.inf, 0, {}
        epochs = range(1, settings.epochs + 1)
        with tqdm(epochs, desc=f"seed {seed}", leave=False, disable=not progress) as bar:
            for epoch in bar:
                model.train()
                optimizer.zero_grad()
                self._loss(model(self.x, self.graph), split.train).backward()
                optimizer.step()

                logits = self.predict(model)
                cost = loss = float(self._loss(logits, split.valid))
                if not math.isfinite(loss):
                    raise Diverged(
                        f"training diverged: the validation loss is {loss} at epoch {epoch} of "
                        f"seed {seed}; try a smaller learning rate"
                    )
                if settings.checkpoint == "score":
                    cost = -self._score(logits, split.valid)
                if cost < best_cost:
                    best_cost, best_epoch = cost, epoch
                    best_state = {k: v.clone() for k, v in model.state_dict().items()}
                    bar.set_postfix_str(f"validation loss {loss:.4f}", refresh=False)
                elif epoch - best_epoch >= settings.patience:
                    break

        model.load_state_dict(best_state)
        logits = self.predict(model)
        run = Run(
            seed=seed,
            test=self._score(logits, split.test),
            valid=self._score(logits, split.valid),
            valid_loss=float(self._loss(logits, split.valid)),
            best_epoch=best_epoch,
            epochs=epoch,
            seconds=round(time.perf_counter() - started, 3),
        )
        return run, model

    @torch.no_grad()
    def predict(self, model: nn.Module) -> Tensor:
        return model.eval()(self.x, self.graph)

    def _new_model(self) -> NodeClassifier:
        return build_model(self.settings, self.x.shape[1], self.dataset.outputs)

    def _optimizer(self, model: NodeClassifier) -> torch.optim.Optimizer:
        first, decay = model.weights[0], self.settings.weight_decay
        groups = [
            {"params": [first], "weight_decay": decay + self.settings.input_decay},
            {"params": [p for p in model.parameters() if p is not first], "weight_decay": decay},
        ]
        fused = self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, lr=self.settings.lr, fused=fused)

    def _loss(self, logits: Tensor, nodes: Tensor) -> Tensor:
        logits, y = logits.index_select(0, nodes), self.y[nodes]
        if self.dataset.multi_label:
            known = ~y.isnan()
            losses = nn.functional.binary_cross_entropy_with_logits(
                logits, y.nan_to_num(), known.to(y.dtype), reduction="sum"
            )
            return losses / known.sum()
        return nn.functional.cross_entropy(logits, y)

    def _score(self, logits: Tensor, nodes: Tensor) -> float:
        logits, y = logits[nodes], self.y[nodes]
        if self.dataset.metric == "accuracy":
            return round(100 * metrics.accuracy(logits, y), 6)
        if not self.dataset.multi_label:
            logits, y = logits.diff(), y[:, None]
        return round(100 * metrics.roc_auc(logits, y), 6)


def _row_normalized(x: Tensor) -> Tensor:
    if not x.is_sparse:
        return nn.functional.normalize(x, p=1, dim=1)
    x = x.coalesce().clone()
    rows, values = x.indices()[0], x.values()
    values /= values.new_zeros(len(x)).index_add_(0, rows, values.abs())[rows].clamp(min=1e-12)
    return x


def _standardized(x: Tensor) -> Tensor:
    """Mean 0 and variance 1; or, so that sparse features stay so, a largest magnitude of 1."""
    if not x.is_sparse:
        spread, mean = torch.std_mean(x.double(), 0, correction=0)
        return ((x - mean) / spread.where(spread > 0, 1.0)).float()
    x = x.coalesce().clone()
    columns, values = x.indices()[1], x.values()
    peaks = values.new_zeros(x.shape[1]).scatter_reduce_(0, columns, values.abs(), "amax")
    values /= peaks.where(peaks > 0, 1.0)[columns]
    return x
