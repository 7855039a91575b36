"""A graph's normalisation and self loops, and whose hold: the graph's, a layer's or a call's."""

from types import EllipsisType
from typing import Literal, NamedTuple

# "missing" is graphfuse's rule. The other three are PyG's, one for each of its formats.
Loops = Literal[
    "none",
    "missing",  # a node without a loop gets one
    "last",  # the same, and of a node's duplicate loops only the last counts
    "replace",  # every node gets a loop, and existing ones do not count
    "add",  # every node gets a loop, on top of existing ones
]
Normalization = str | EllipsisType | None
SelfLoops = bool | EllipsisType


class Rule(NamedTuple):
    """How a propagation turns the edges into P."""

    normalization: str | None = "sym"
    loops: Loops = "missing"
    fill: float = 1.0  # the weight of an added loop

    @staticmethod
    def of(normalization: str | None, self_loops: bool) -> "Rule":
        if normalization not in ("sym", "rw", None):
            raise ValueError(f"normalization must be 'sym', 'rw' or None, got {normalization!r}")
        return Rule(normalization, "missing" if self_loops else "none")


class Options(NamedTuple):
    """What a graph was built with. An option that nobody named is `...`."""

    normalization: Normalization = ...
    self_loops: SelfLoops = ...
    are_named: bool = True  # False in an older pickle, which holds both, named or not
    has_every_loop: bool = False  # then `self_loops` makes no difference

    def rule(self, normalization: Normalization = ..., self_loops: SelfLoops = ...) -> Rule:
        """A call's keywords hold over these options, and these over the defaults."""
        normalization = self.normalization if normalization is ... else normalization
        self_loops = self.self_loops if self_loops is ... else self_loops
        return Rule.of(
            "sym" if normalization is ... else normalization, self_loops is ... or self_loops
        )

    def check_layer(self, layer: object, normalization: Normalization, loops: SelfLoops) -> None:
        """Refuses an option that differs from the layer's, which is `...` if it has none."""
        for name, named, own in (
            ("normalization", self.normalization, normalization),
            ("self_loops", ... if self.has_every_loop else self.self_loops, loops),
        ):
            if named is not ... and own is not ... and named != own:
                raise ValueError(
                    f"the graph has {name}={named!r}, but this {type(layer).__name__} has "
                    f"{name}={own!r}; build the graph with that, or without {name}"
                )

    def check_unused(self, user: str, normalization: str | None = None) -> None:
        """For an op that takes the edges as given, or whose result equals one `normalization`'s."""
        if not self.are_named:
            return
        if self.normalization not in (..., None, normalization):
            raise ValueError(
                f"{user} uses the edges as given, but the graph was built with normalization="
                f"{self.normalization!r}; call gf.propagate for that, or leave the option out"
            )
        if self.self_loops is not ... and self.self_loops and not self.has_every_loop:
            raise ValueError(
                f"{user} uses the edges as given, but the graph was built with self_loops=True; "
                "add the loops to the edges themselves, or leave the option out"
            )


UNSET = Options()
