"""What the optimizers of `gpumuster.optim` have in common."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from gpumuster._training.module import TableModule
from gpumuster_core.errors import InvalidError
from gpumuster_core.link.pool import Link
from gpumuster_core.rows.io import paths, restoring, saving, urls
from gpumuster_core.rows.io.manifest import ParamGroup, SavedOptimizer
from gpumuster_core.rows.tensor import ShardedTensor
from gpumuster_core.rows.training import settings
from gpumuster_core.rows.training.sparse import SparseRows, added
from gpumuster_core.rows.training.state import TrainedTable
from gpumuster_core.rows.training.trainers import Trainers, require_agreement
from gpumuster_core.rows.updates import Rule, Update
from gpumuster_core.system.warning import warn
from gpumuster_workers.torch_compat.scaling import ScaledOptimizer

Group = dict[str, Any]
Params = TableModule | Iterable[TableModule] | Iterable[Group]


class Member(NamedTuple):
    """One of an optimizer's tables, with its parameter group and the modules that look it up."""

    trained: TrainedTable
    group: Group
    modules: list[TableModule]

    def take_gradient(self) -> SparseRows | None:
        terms = [rows for rows in (module._gradient.take() for module in self.modules) if rows]
        return added(terms) if terms else None


class Begun(NamedTuple):
    trainers: Trainers | None
    """The ranks that step together, if the optimizer is collective."""
    has_overflowed: bool
    """Whether the scaler of any of them has seen an overflow."""


class TableOptimizer(ScaledOptimizer, ABC):
    """Its parameter groups list a stand-in for each module, whose `grad` has the values of that module's gradient."""

    _rule: ClassVar[Rule]

    def __init__(self, params: Params, defaults: Group, collective: bool, master_weights: bool) -> None:
        self._is_collective = bool(collective)
        self._has_master_weights = bool(master_weights)
        self._modules: dict[torch.Tensor, TableModule] = {}
        self._trained: dict[int, TrainedTable] = {}
        self._has_just_loaded = False
        given = _listed(params)
        groups: list[Any] = given if given and all(isinstance(item, dict) for item in given) else [{"params": given}]
        for group in groups:  # No state is made if a later group is refused.
            settings.check(defaults | group)
            _modules_in(group)
        super().__init__(groups, defaults)

    @abstractmethod
    def _initial_state(self, group: Group) -> dict[str, float]:
        """The rule's states by torch's names, with the value that each begins with."""

    @abstractmethod
    def _needs_step_number(self, group: Group) -> bool: ...

    @abstractmethod
    def _sized(self, update: Update, group: Group, number: int) -> Update:
        """The update for the step with this number, which counts from 1."""

    def add_param_group(self, param_group: Group) -> None:
        """Train more embeddings, with settings of their own: `{"params": [embedding], "lr": 0.1}`."""
        modules, group = _modules_in(param_group), self.defaults | param_group
        settings.check(group)
        others = [module.table for module in self._modules.values()]
        for table in (module.table for module in modules):
            if table._table.link.access.group != (others or [modules[0].table])[0]._table.link.access.group:
                raise InvalidError(f"The table {table.name!r} is in another group of ranks. Give it its own optimizer.")
            if any(other._table.entry == table._table.entry for other in others):
                raise InvalidError(f"The table {table.name!r} is in two parameter groups, and can be in only one.")
        for module in modules:
            self._trained_table(module, group)
            module._gradient.has_optimizer = True
        stand_ins = {module._gradient.stand_in: module for module in modules}
        super().add_param_group(param_group | {"params": list(stand_ins)})
        self._modules |= stand_ins

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send the gradients to the rows, and return when they have been applied. That uses the gradients up.

        Args:
            closure: As in torch, a function that is called first, and whose result is returned.

        Raises:
            InvalidError: A setting has been changed to one that is not supported. Nothing has been applied.
            NotFoundError: A table or its state has been dropped.
            UnavailableError: A holder of rows is gone. Each row is as before or after the step, with its state.
            StateError: The optimizer is collective, and this process has no process group.
            MismatchError: It is collective, and the ranks differ in their tables, settings or loads.
            RankError: It is collective, and the step has failed on another rank.
        """
        try:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._step()
        except BaseException:
            self._forget_scaler()
            raise
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _step(self) -> None:
        trainers, has_overflowed = self._begin("step")
        members = self._members()
        gradients = [member.take_gradient() for member in members]
        self._tell_scaler(has_overflowed)
        if has_overflowed:
            return
        for module in self._modules.values():
            module._lookups.note_step()
        _divide(gradients, self._gradient_scale() * (trainers.count if trainers else 1))
        if trainers:
            gradients = [trainers.exchange(m.trained.table, own) for m, own in zip(members, gradients, strict=True)]
        due = [(member, gradient) for member, gradient in zip(members, gradients, strict=True) if gradient]
        count = partial(self._count, [member for member, _ in due], trainers)
        numbers = trainers.share(count, len(due))[0] if trainers else count()
        if trainers:  # Nobody looks up the next batch until all rows have been stepped.
            trainers.run_everywhere(partial(self._apply, due, numbers))
        else:
            self._apply(due, numbers)

    def _begin(self, doing: str) -> Begun:
        """Checks the settings, and that all ranks which step together are `doing` the same."""

        def check() -> Sequence[float]:
            for group in self.param_groups:
                settings.check(group)
            return self._mark(doing) if self._is_collective else 0, self._has_overflowed()

        if not self._is_collective:
            return Begun(None, bool(check()[1]))
        trainers = Trainers(self._link.access.group)
        marks, overflows = zip(*trainers.share(check, 2), strict=True)
        require_agreement(marks)
        self._has_just_loaded = False
        return Begun(trainers, any(overflows))

    def _mark(self, doing: str) -> int:
        """It is equal on ranks that would do the same. One that has missed a load may have looked up the old rows."""
        terms = [
            (trained.table.entry.generation, self._sized(trained.update, group, 2), bool(group["maximize"]))
            for trained, group, _ in self._members()
        ]
        return zlib.crc32(repr((doing, terms, self._has_just_loaded)).encode())

    def _count(self, members: list[Member], trainers: Trainers | None) -> Sequence[float]:
        """Of ranks that step together, the first counts for all."""
        if trainers and trainers.rank:
            return [0] * len(members)
        return [trained.count_step(needs_number=self._needs_step_number(group)) for trained, group, _ in members]

    def _apply(self, due: list[tuple[Member, SparseRows]], numbers: Sequence[float]) -> None:
        for ((trained, group, _), (rows, values)), number in zip(due, numbers, strict=True):
            trained.step(
                self._sized(trained.update, group, int(number)), rows, -values if group["maximize"] else values
            )

    @torch.no_grad()
    def _gradient_norms(self, norm_type: float) -> torch.Tensor:
        """Norms whose own norm is that of the next step's gradient. If the optimizer is collective, so is this.

        Afterwards one stand-in for each table has all of that table's gradient, or of this rank's range of it.
        """
        trainers = self._begin("clip").trainers
        values = []
        for member in self._members():
            gradient = member.take_gradient()
            if trainers:  # What comes back is a sum and not yet a mean, so the step can exchange it once more.
                gradient = trainers.exchange(member.trained.table, gradient)
            if gradient:
                member.modules[0]._gradient.add(gradient)
                values += [gradient.values] if gradient.values.numel() else []
        norm = float(torch.nn.utils.get_total_norm(values, norm_type))
        norms = [[norm]] if trainers is None else trainers.share(lambda: [norm], 1)
        has_doubles = any(stand_in.dtype is torch.float64 for stand_in in self._modules)
        return torch.tensor(norms, dtype=torch.float64 if has_doubles else torch.float32, device="cpu") / len(norms)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients that no step has used."""
        for module in self._modules.values():
            module.zero_grad(set_to_none)

    def state_tables(self, embedding: TableModule) -> dict[str, ShardedTensor]:
        """The tables that hold the state of an embedding's table, by torch's names. "step" is the step count.

        Every optimizer of this kind on that table shares them, in any process. To begin afresh, drop them and make a
        new optimizer.

        Args:
            embedding: One of this optimizer's modules.

        Raises:
            InvalidError: The optimizer does not train this module.

        Example:
            >>> int(optimizer.state_tables(embedding)["step"][0])
            0
        """
        for member in self._members():
            if any(module is embedding for module in member.modules):
                return {name: ShardedTensor(table) for name, table in member.trained.states.items()}
        raise InvalidError(f"This optimizer does not train {embedding!r:.80}.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tables, their state and the settings as one checkpoint. One process calls it.

        An earlier checkpoint in that folder stays whole until the new one is. No trainer should step meanwhile. With
        `collective=True` none can, since the others wait for this one in their next step.

        Args:
            path: The folder. It is made on this machine, unless only the group's first node has the folder above it.

        Raises:
            FileError: The folder cannot be written, or holds a save that is no checkpoint.
            InvalidError: The path is a URL, or a setting is not supported or is a value that JSON cannot hold.

        Example:
            >>> optimizer.save("checkpoints/words")
        """
        folder = _one_path(path)
        if urls.is_url(folder):
            raise InvalidError(f"A checkpoint is saved to a folder, and {folder} is a URL. Copy it there afterwards.")
        saving.save_contents(self._link, self._contents(settings.to_json), Path(folder))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Put a checkpoint's rows and state into the tables, for all trainers, and its settings into this optimizer.

        The tables may be on any number of ranks, and are matched by their order. With `collective=True`, all ranks
        call this. Otherwise any trainer may, but a load undoes the others' steps, so put a barrier after it.

        Args:
            path: A folder from `save`, or its URL. If this machine has no such path, the group's first node looks.

        Raises:
            MismatchError: The checkpoint is of another kind of optimizer, or of other tables. Nothing has changed.
            FileError: It is damaged, or is no checkpoint. Nothing has changed.
            NotFoundError: There is no such folder.

        Example:
            >>> optimizer.load("checkpoints/words")
        """
        saved = restoring.restore(self._link, self._contents(lambda group: {}), _one_path(path))
        for group, old in zip(self.param_groups, saved.param_groups, strict=True):
            settings.restore(group, old.settings)
        for module in self._modules.values():
            module._lookups.forget()
        self._has_just_loaded = True

    def state_dict(self) -> dict[str, Any]:
        """Only the settings, with a warning that says so. `save` writes the rest."""
        warn(
            "This optimizer's state_dict holds its settings, and neither its tables nor their state. "
            "optimizer.save(folder) writes all three."
        )
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the settings from what `state_dict` gave."""
        if state_dict.get("state"):
            raise InvalidError(
                "This state_dict has the state of one of torch's optimizers, which would be ignored. Copy its values "
                "into the tables that optimizer.state_tables(embedding) gives."
            )
        super().load_state_dict(state_dict)

    def _contents(self, settings_of: Callable[[Group], Mapping[str, Any]]) -> saving.Contents:
        members, entries = self._members(), {}
        for member in members:
            entry = member.trained.table.entry
            entries[entry.name] = entry
            entries |= {f"{entry.name}/{name}": state.entry for name, state in member.trained.states.items()}
        groups = tuple(
            ParamGroup(tuple(m.trained.table.entry.name for m in members if m.group is group), dict(settings_of(group)))
            for group in self.param_groups
        )
        return saving.Contents(entries, SavedOptimizer(self._rule.name.lower(), groups))

    def _members(self) -> list[Member]:
        members: dict[TrainedTable, Member] = {}
        for group in self.param_groups:
            for stand_in in group["params"]:
                module = self._modules[stand_in]
                trained = self._trained_table(module, group)
                members.setdefault(trained, Member(trained, group, [])).modules.append(module)
        return list(members.values())

    def _trained_table(self, module: TableModule, group: Group) -> TrainedTable:
        table = module.table._table
        if table.entry.generation not in self._trained:
            self._trained[table.entry.generation] = TrainedTable.get_or_create(
                table, self._rule, self._initial_state(group), master_weights=self._has_master_weights
            )
        return self._trained[table.entry.generation]

    @property
    def _link(self) -> Link:
        return next(iter(self._modules.values())).table._table.link

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds the tables' state again when it first needs it."""
        own = {
            name: vars(self)[name] for name in ("_is_collective", "_has_master_weights", "_modules", "_has_just_loaded")
        }
        return super().__getstate__() | own | {"_trained": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for module in self._modules.values():
            module._gradient.has_optimizer = True


def _listed(params: Any) -> list[Any]:
    """A set is not taken apart, since its order differs from process to process."""
    is_one = isinstance(params, torch.nn.Module | torch.Tensor | ShardedTensor | dict | set | frozenset | str)
    is_list = isinstance(params, torch.nn.ModuleList) or (isinstance(params, Iterable) and not is_one)
    return list(params) if is_list else [params]


def _modules_in(group: Group) -> list[TableModule]:
    """An iterator in the group is replaced by a list, as torch does it."""
    modules = group["params"] = _listed(group.get("params", ()))
    strangers = [module for module in modules if not isinstance(module, TableModule)]
    if strangers or not modules:
        raise InvalidError(
            "This optimizer takes a list of gm.nn.Embedding and gm.nn.EmbeddingBag modules themselves, and got "
            f"{f'a {type(strangers[0]).__name__}' if strangers else 'none'}. They have no parameters(). "
            "Give those of the rest of the model to one of torch's optimizers."
        )
    return modules


def _divide(gradients: Iterable[SparseRows | None], divisor: float) -> None:
    for gradient in gradients:
        if gradient and divisor != 1:
            gradient.values.div_(divisor)


def _one_path(path: str | os.PathLike[str]) -> str:
    return paths.absolute(paths.as_texts([path])[0])
