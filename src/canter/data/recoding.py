"""Re-encoding episodes in another schema's columns, category codes and fill values."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from canter.data.encoding import Encoding, counterparts
from canter.data.episodes import Episodes
from canter.data.fitting import fit, infer_actions, infer_observations
from canter.data.naming import listed
from canter.data.schema import Column, Schema, is_plain
from canter.data.survey import in_order
from canter.data.tables import of_columns
from canter.errors import DatasetError
from canter.steps import Tree


def with_all_options(episodes: Episodes) -> Episodes:
    """Inferred spaces have only the options that the rows hold."""
    if (schema := episodes.schema) is None or episodes.has_declared_spaces:
        return episodes
    observation_space = Encoding(schema.observations, False).space(episodes.observation_space)
    action_space = Encoding(schema.actions, True).space(episodes.action_space)
    return dataclasses.replace(
        episodes,
        observation_space=observation_space,
        action_space=action_space,
        observations=fit("observations", observation_space, episodes.observations),
        final_observations=fit("final_observations", observation_space, episodes.final_observations),
        actions=fit("actions", action_space, episodes.actions),
    )


def recoded(episodes: Episodes, schema: Schema | None) -> Episodes:
    """Data that has no columns is taken by position, which is sound only for plain numbers."""
    own = episodes.schema
    if schema is None or not schema.observations:
        return episodes
    if own is None or not own.observations:
        if named := [x.name for x in schema.observations + schema.actions if not is_plain((x,))]:
            raise DatasetError(f"it has no columns, so nothing says how it numbers the values of {listed(named)}.")
        return dataclasses.replace(episodes, schema=schema)
    changes = {}
    if not _are_alike(own.observations, schema.observations):
        for name in ("observations", "final_observations"):
            changes[name] = _moved(getattr(episodes, name), own.observations, schema.observations, False)
        changes["observation_space"] = infer_observations(*changes.values())
    if not _are_alike(own.actions, schema.actions):
        changes["actions"] = _moved(episodes.actions, own.actions, schema.actions, True)
        changes["action_space"] = infer_actions(changes["actions"])
    is_declared = episodes.has_declared_spaces and not changes
    schema = replace(own, observations=schema.observations, actions=schema.actions)
    episodes = dataclasses.replace(episodes, schema=schema, has_declared_spaces=is_declared, **changes)
    return with_all_options(episodes)


def aligned(parts: Sequence[Episodes]) -> list[Episodes]:
    """In one schema: the first that has columns, with the options and gaps of the rest."""
    schemas = [part.schema for part in parts if part.schema and part.schema.observations]
    schema = schemas[0] if schemas else parts[0].schema
    try:
        for other in schemas[1:]:
            observations, actions = (
                _merged(getattr(schema, x), getattr(other, x)) for x in ("observations", "actions")
            )
            schema = replace(schema, observations=observations, actions=actions)
        return [dataclasses.replace(recoded(part, schema), schema=schema) for part in parts]
    except DatasetError as error:
        raise DatasetError(f"A dataset cannot be joined to the others: {error}") from None


def _are_alike(own: tuple[Column, ...], wanted: tuple[Column, ...]) -> bool:
    """Whether the arrays of the one are those of the other. A list of numbers may stand for as many columns."""
    if is_plain(own + wanted) and any(x.shape for x in own + wanted) and 1 in (len(own), len(wanted)):
        return len(own) == len(wanted) or not {x.name for x in own} & {x.name for x in wanted}
    if counterparts(wanted, names := [x.name for x in own]) != names:
        return False
    return all((a.kind, a.options, a.fill) == (b.kind, b.options, b.fill) for a, b in zip(own, wanted, strict=True))


def _moved(tree: Tree, own: tuple[Column, ...], wanted: tuple[Column, ...], of_actions: bool) -> Tree:
    values, encoding = Encoding(own, of_actions).decoded(tree), Encoding(wanted, of_actions)
    columns, names = list(values.values()), counterparts(wanted, list(values))
    table = of_columns(
        list(values), lambda place: columns[place] if columns[place].ndim == 1 else columns[place].tolist()
    )
    return encoding.of_table(table, names, len(columns[0]), ".")


def _merged(columns: tuple[Column, ...], others: tuple[Column, ...]) -> tuple[Column, ...]:
    if len(columns) != len(others):
        if is_plain(columns + others) and _are_alike(others, columns):
            return columns
        raise DatasetError(f"it has {listed([x.name for x in others])}, and they {listed([x.name for x in columns])}.")
    by_name = {column.name: column for column in others}
    return tuple(_wider(x, by_name[name]) for x, name in zip(columns, counterparts(columns, [*by_name]), strict=True))


def _wider(column: Column, other: Column) -> Column:
    are_names = {isinstance(x.options[0], str) if x.options else None for x in (column, other)}
    if len(are_names) > 1:
        raise DatasetError(f"{column.name!r} is {column} in one, and {other} in another. Give both the same kinds=.")
    if column.options:
        added = in_order({*other.options} - {*column.options})
        options = column.options + added if column.is_listed else in_order({*column.options, *added})
        return replace(column, options=options, is_listed=column.is_listed and added in ((), (None,)))
    wider = column if column.kind in (other.kind, "real") or other.kind == "flag" else other
    if column.fill is None and other.fill is not None:
        wider = other
    return replace(wider, name=column.name, dtype=np.result_type(column.dtype, other.dtype).name)
