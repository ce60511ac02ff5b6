"""What it takes to build a model again, as plain data."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import nn

from recsys.config.settings import CUSTOM, TABLE_DTYPES
from recsys.distributed import Plan
from recsys.layers import EmbeddingBagCollection, ShardedEmbeddingBagCollection
from recsys.models.click_model import ClickModel, Features
from recsys.models.input_block import WithInputBlock, core_of
from recsys.models.tasks import Task, Tasks
from recsys.models.towers import ARCHITECTURES
from recsys.stored_fields import Fields, conforming
from recsys.tables import Attended, TableSpec

INITIAL_BOUND = 0.01
_FIELDS = Fields(
    "architecture",
    "options",
    "num_dense",
    "tables",
    table_dtype="float32",
    target=None,
    features=None,
    probe=None,
    tasks=(),
    attended=(),
)
_LIST_FIELDS = Fields("name", "query", "extras")
_TASK_FIELDS = Fields("label", "kind", "weight", "center", "scale", "negative_rate")
_TABLE_FIELDS = Fields(
    "name",
    "num_embeddings",
    "embedding_dim",
    features=(),
    mode="sum",
    padding_idx=None,
    scale_grad_by_freq=False,
    unpooled=(),
    raw_ids=False,
    admit_after=1,
)
# Classes that were handed to this process. One from a notebook or a function cannot be imported.
_REGISTERED: dict[str, type] = {}


@dataclass(frozen=True)
class ModelDescription:
    """A model without its weights.

    Attributes:
        architecture: A key of `ARCHITECTURES`, or `CUSTOM` for the class that `target` names.
        options: The tower's arguments, apart from the features.
        features: For a `NamedTower`, the fields of its `Features`.
        attended: The lists that reach the tower through attention. With their extras they are unpooled.
        probe: For a user's own tower, `outputs_of` it once trained. They tell if its class has changed.
    """

    architecture: str
    options: Mapping[str, Any]
    num_dense: int
    tables: tuple[TableSpec, ...]
    table_dtype: str = "float32"
    target: str | None = None
    features: Mapping[str, Any] | None = None
    probe: list[float] | None = None
    tasks: Tasks = field(default_factory=Tasks)
    attended: tuple[Attended, ...] = ()

    def __post_init__(self) -> None:
        for key, known in (("architecture", (*ARCHITECTURES, CUSTOM)), ("table_dtype", TABLE_DTYPES)):
            if getattr(self, key) not in known:
                raise ValueError(f"{key} must be one of {', '.join(known)}, got {getattr(self, key)!r}")
        if self.probe is not None and len(conforming(list[float], self.probe)) != 2 * len(self.tasks.members):
            raise ValueError("probe must be two numbers for each task")
        listed = {name for history in self.attended for name in (history.name, *history.extras)}
        if listed != {name for table in self.tables for name in table.unpooled}:
            raise ValueError("the unpooled features must be the attended lists and their extras")
        if not listed.isdisjoint(history.query for history in self.attended):
            raise ValueError("a list must be attended to by a pooled feature")
        if isinstance(self.target, str) != (self.architecture == CUSTOM):
            raise ValueError(f"target must name a class if architecture is {CUSTOM}, and otherwise be null")

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        values = _FIELDS.read({key: value for key, value in stored.items() if key != "label"})
        values["tables"] = tuple(TableSpec(**_TABLE_FIELDS.read(table)) for table in values["tables"])
        values["attended"] = tuple(Attended(**_LIST_FIELDS.read(entry)) for entry in values["attended"])
        # `label` is null with `dataset.labels`. The first release stored no task, which means a binary one.
        label = stored.get("label")
        members = tuple(Task(**_TASK_FIELDS.read(task)) for task in values["tasks"]) or (Task(label),)
        named = label is None and members[0].label is not None
        if not named and [task.label for task in members] != [label]:
            raise ValueError(f"the one task must be that of the label {label!r}")
        values["tasks"] = Tasks(members, named)
        return cls(**values)

    def as_stored(self) -> dict[str, Any]:
        return _FIELDS.of(self) | {
            "label": None if self.tasks.named else self.tasks.members[0].label,
            "tables": list(map(_TABLE_FIELDS.of, self.tables)),
            "tasks": list(map(_TASK_FIELDS.of, self.tasks.members)),
            "attended": list(map(_LIST_FIELDS.of, self.attended)),
        }

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.table_dtype)

    @property
    def num_sparse(self) -> int:
        """The vectors that the tower is given."""
        return sum(len(table.features) for table in self.tables) - sum(
            len(history.extras) for history in self.attended
        )

    def build_tower(self) -> nn.Module:
        tower: Callable[..., nn.Module] = (
            ARCHITECTURES[self.architecture] if self.target is None else import_tower(self.target)
        )
        try:
            if self.features is not None:
                return tower(features=Features(**self.features), **self.options)
            core = tower(num_dense=self.num_dense, num_sparse=self.num_sparse, **self.options)
            dim = self.options["embedding_dim"]
            if self.attended or any(table.embedding_dim != dim for table in self.tables):
                return WithInputBlock(core, self.tables, self.attended, dim)
            return core
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"cannot build the tower {self.target or self.architecture}: {error}") from error

    @torch.no_grad()
    def outputs_of(self, tower: nn.Module) -> torch.Tensor:
        """For two made-up rows, from a tower on the CPU."""
        is_named = self.features is not None
        width = (
            sum(table.pooled_dim for table in self.tables)
            if is_named
            else self.num_sparse * self.options["embedding_dim"]
        )
        rows = (torch.arange(2.0 * size).sin().view(2, size) for size in (self.num_dense, width))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return core_of(tower.eval())(*rows)

    def build(self, device: torch.device | str, *, plan: Plan | None = None) -> ClickModel:
        """A model with fresh weights, drawn from torch's global seed. A `plan` places its tables."""
        # The tower is drawn first and on the CPU, so that it does not depend on where tables live.
        tower = self.build_tower().to(device)
        whole = plan is None or plan.world_size == 1
        collection = EmbeddingBagCollection if whole else partial(ShardedEmbeddingBagCollection, plan=plan)
        tables = collection(
            self.tables if plan is None else plan.specs,
            device=device,
            dtype=self.dtype,
            output_dtype=torch.float32,
            init=self.initialize,
        )
        return ClickModel(tables, tower, self.tasks)

    @staticmethod
    def initialize(block: torch.Tensor, spec: TableSpec) -> None:
        # A small table's ±1/sqrt(rows) is noise that a short run never unlearns.
        bound = min(INITIAL_BOUND, spec.num_embeddings**-0.5)
        block.uniform_(-bound, bound)


def name_tower(tower: type) -> str:
    """The name under which `import_tower` finds this class from now on."""
    name = f"{tower.__module__}.{tower.__qualname__}"
    _REGISTERED[name] = tower
    return name


def import_tower(target: str) -> type[nn.Module]:
    """Import `package.module.Class`. Anything but an `nn.Module` subclass is refused, and never called."""
    found = _REGISTERED.get(target) or import_named(target, "tower")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"the tower {target} must be a subclass of torch.nn.Module")
    return found


def import_named(target: str, role: str) -> object:
    """What `package.module.name` names. `role` says in an error what it was to be."""
    parts = target.split(".")
    if parts[0] == "__main__" or "<locals>" in parts:
        if len(parts) == 2 and hasattr(sys.modules["__main__"], parts[1]):
            return getattr(sys.modules["__main__"], parts[1])
        raise ValueError(
            f"the {role} {target} was defined in a script, a notebook or a function; define {parts[-1]} "
            "there again, or train with one from a module that can be imported"
        )
    # Importing a package's `__main__` would run it as a program.
    if len(parts) < 2 or not all(part.isidentifier() and not part.startswith("__") for part in parts):
        example = "Class" if role == "tower" else "function"
        raise ValueError(f"the {role} {target!r} must be named like package.module.{example}")
    try:
        return resolve_name(target)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise ValueError(
            f"cannot import the {role} {target}: {error}; install its package, or put its folder on "
            "PYTHONPATH"
        ) from error
