"""Which methods a run uses, and in what order."""

from dataclasses import dataclass, field
from itertools import product
from typing import ClassVar

from jaxmem.errors import InputError, require, unknown
from jaxmem.settings import imported
from jaxmem.training.credit.base import Method
from jaxmem.training.credit.by_pair import ByPair
from jaxmem.training.credit.cot_flow import CotFlow
from jaxmem.training.credit.ctc import Ctc
from jaxmem.training.credit.fine_mem import FineMem
from jaxmem.training.credit.latent import Latent
from jaxmem.training.credit.rlrr import Rlrr
from jaxmem.training.credit.shear import Shear

# Rewards, then the outcome's advantages, then the steps', then the tokens' weights.
_ORDER = ("latent", "ctc", "rlrr", "cot_flow", "fine_mem", "by_pair", "shear")
_CLASHES = {
    **dict.fromkeys(
        [
            ("ctc", "rlrr"),
            ("ctc", "cot_flow"),
            ("rlrr", "cot_flow"),
            ("latent", "cot_flow"),
            ("ctc", "fine_mem"),
            ("ctc", "by_pair"),
            ("fine_mem", "by_pair"),
        ],
        "each replaces what the other gives",
    ),
    **dict.fromkeys(product(["latent"], ["rlrr", "shear"]), "the second needs a verifier"),
}


@dataclass(frozen=True)
class CreditSettings:
    """The credit methods of a run, and each one's settings."""

    methods: tuple[str, ...] = ()
    """Names, or `module:function`, which come last. None is plain GRPO."""
    fine_mem: FineMem = field(default_factory=FineMem)
    ctc: Ctc = field(default_factory=Ctc)
    latent: Latent = field(default_factory=Latent)
    shear: Shear = field(default_factory=Shear)
    rlrr: Rlrr = field(default_factory=Rlrr)
    cot_flow: CotFlow = field(default_factory=CotFlow)
    by_pair: ClassVar = ByPair()

    def __post_init__(self) -> None:
        for name in self.methods:
            if name not in _ORDER and ":" not in name:
                raise InputError(f"methods: {unknown('method', name, _ORDER)}")
        for (first, second), reason in _CLASHES.items():
            require(
                not {first, second} <= set(self.methods),
                f"methods cannot hold both {first} and {second}: {reason}.",
            )

    def chosen(self) -> tuple[Method, ...]:
        own = {name: imported(name) for name in self.methods if ":" in name}
        for name, method in own.items():
            require(callable(method), f"credit.methods: {name} must be a function.")
        return *(getattr(self, name) for name in _ORDER if name in self.methods), *own.values()

    @property
    def needs(self) -> set[str]:
        return {name for method in self.chosen() for name in getattr(method, "needs", ())}
