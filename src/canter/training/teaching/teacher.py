"""The run that a student learns from: read once, and from then on held in the student's state and checkpoints."""

import copy
import dataclasses
import os
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.algorithms import Algorithm, Distill
from canter.algorithms.registry import algorithm_class
from canter.config.kinds import own_keys
from canter.data.schema import check_fits_an_env
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, EnvError, InvalidHyperparameter
from canter.networks.heads import AnyActor
from canter.runs.folder import shown
from canter.runs.tensor_file import Tensors
from canter.steps import Spec, Tree
from canter.training.checkpoint.algorithm import stored_algorithm
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header, checkpoint_path
from canter.training.checkpoint.names import stored_names
from canter.training.checkpoint.origin import Origin
from canter.training.checkpoint.spec import spec_fields, stored_spec
from canter.training.normalization import Scaling
from canter.training.teaching.translation import Translation
from canter.training.warm_start.rule import by_entry

_KEPT = (
    *("canter_version", "algorithm", "own_algorithm", "seed", "split_seed"),
    *("iterations", "updates", "init_from", "env_name", "env_variant"),
)


class Teacher:
    """The policy that a student imitates.

    `header` has what it takes to build its policy again, and `arrays` that policy's and its statistics'.

    A loaded student's has no `arrays`, since they are in its state. `folder` is where the teacher lies, if anywhere.
    """

    def __init__(self, header: Header, path: Path | None, folder: Path | None = None) -> None:
        self.path, self.folder, self.arrays = path, folder, list[np.ndarray]()
        self.label = f"the teacher {shown(path)}" if path else "the teacher"
        own = [key for key in own_keys(header.config) if key != "optimizer"]
        if header.own_algorithm or own:
            raise InvalidHyperparameter(
                f"The {own[0] if own else 'algorithm'} of {self.label} is your own code, which the student's "
                "checkpoint could not hold. Use a built-in one, or record its play with `canter collect` for bc."
            )
        # Nothing is trained, so any optimizer will do.
        check_fits_an_env(header.schema)
        config = header.config | dict.fromkeys(own_keys(header.config), "adam")
        self.spec = stored_spec(header, path or Path("The teacher"))
        self.header = Header(**{x: getattr(header, x) for x in _KEPT}, **spec_fields(self.spec), config=config)
        self.algorithm = algorithm = stored_algorithm(self.header, None, {})
        if algorithm.multi_agent:
            raise InvalidHyperparameter(f"distill trains one agent, but {self.label} is a team's {algorithm.name}.")
        carry = jax.eval_shape(lambda: algorithm.initial_carry(self.spec, 1))
        if jax.tree.leaves(carry) and not algorithm.carries_only_noise:
            raise InvalidHyperparameter(
                f"A teacher must act on the observation alone, but {self.label} is a recurrent {algorithm.name} "
                "policy. Train one that is shown the hidden state, or that has a frame_stack."
            )

    @classmethod
    def of(cls, header: Header, tensors: Tensors, path: Path | None, folder: Path | None) -> "Teacher":
        """With a copy of its part of a run's `tensors`."""
        teacher = cls(header, path, folder)
        for name, shape in zip(*map(jax.tree.leaves, teacher._layout), strict=True):
            found = tensors.get(name)
            # A run that had no init_from keeps one count for all the entries of an observation.
            fitting = (shape.shape, ()) if name.startswith("scaling.") else (shape.shape,)
            if found is None or found.shape not in fitting:
                raise CheckpointError(f"The config of {teacher.label} needs {name} to be {list(shape.shape)}.")
            teacher.arrays.append(np.array(np.broadcast_to(found, shape.shape), shape.dtype, order="C"))
        return teacher

    @classmethod
    def read(cls, path: Any) -> "Teacher":
        if not isinstance(path, str | os.PathLike):
            raise InvalidHyperparameter(f"teacher must be a run folder, a checkpoint or a Trainer, got {path!r}.")
        file = checkpoint_path(Path(path)).absolute()
        header, tensors, _ = CHECKPOINT_FILE.open(file)
        return cls.of(header, tensors, file, file.resolve().parent)

    @classmethod
    def read_again(cls, stored: Mapping[str, Any]) -> "Teacher":
        """The one that a description names, for a run that has no checkpoint yet."""
        path, problem = stored.get("path"), "was a Trainer, which is not stored"
        if isinstance(path, str):
            if Path(path).is_file() and (teacher := cls.read(path)).origin.checksum == stored.get("checksum"):
                return teacher
            problem = f"{path} is gone or has changed"
        raise CheckpointError(f"This run has no checkpoint, and its teacher {problem}. Start it again, with --teacher.")

    @classmethod
    def of_sweep(cls, stored: Mapping[str, Any], checkpoints: Sequence[Path]) -> "Teacher | None":
        """Only a member that has no checkpoint yet needs the teacher's own file."""
        if all(path.exists() for path in checkpoints):
            return cls.held_by(CHECKPOINT_FILE.read_header(checkpoints[0]))
        return cls.read_again(stored)

    @classmethod
    def held_by(cls, record: Header) -> "Teacher | None":
        """That of a student's checkpoint, which needs no other file."""
        return cls(record.teacher_header, None) if record.teacher_header else None

    @cached_property
    def origin(self) -> Origin:
        header, algorithm = self.header, self.algorithm
        return Origin(
            path=str(self.path) if self.path else None,
            algorithm=header.algorithm,
            step=header.updates + header.iterations * algorithm.data().n_steps * algorithm.n_envs,
            checksum=f"{zlib.crc32(b''.join(x.tobytes() for x in self.arrays)):08x}",
        )

    @property
    def shapes(self) -> tuple[Tree, Scaling]:
        """Of its policy and its statistics."""
        return self._layout[1]

    def translation_for(self, student: Any, spec: Spec) -> Translation:
        return Translation(self.algorithm, self.spec, student, spec, self.label)

    def check_env(self, student: Algorithm, source: EnvSource) -> None:
        """Refuse an env whose observations or actions it would misread."""
        self.translation_for(student, source.spec)
        if self.spec.env_as_given and "normalize_obs" in source.config:
            raise EnvError(
                f"The env's NormalizeObservation is bypassed, but {self.label} is from a release that kept it running "
                "and stored no statistics of it. Train the teacher again."
            )

    def check_outside(self, folder: Path | None) -> None:
        if folder and self.folder and self.folder.resolve() == folder.resolve():
            raise CheckpointError(
                f"{shown(folder)} holds the teacher, which would be lost. Give the student a folder of its own: "
                "log_dir= in Python, or --out on the command line."
            )

    def __getstate__(self) -> dict[str, Any]:
        """A Ray task traces the layout again."""
        return {name: value for name, value in vars(self).items() if name != "_layout"}

    @cached_property
    def _layout(self) -> tuple[Any, Any]:
        """The stored names of its policy and statistics, and their shapes."""
        algorithm, spec, origin = self.algorithm, self.spec, self.header.init_from

        def as_it_acted(node: Tree) -> Tree:
            if isinstance(node, AnyActor) and origin and origin.tanh_mean is not None:
                object.__setattr__(node := copy.copy(node), "tanh_mean", origin.tanh_mean)
            return node

        def state() -> tuple[Any, Scaling]:
            agent = algorithm.at(0.0).init(jax.random.key(0), spec)
            agent = jax.tree.map(as_it_acted, agent, is_leaf=lambda x: isinstance(x, AnyActor))
            scaling = Scaling.create(dataclasses.replace(algorithm, normalize_reward=False), spec)
            return agent, dataclasses.replace(scaling, obs=[x and by_entry(x) for x in scaling.obs])

        agent, scaling = jax.eval_shape(state)
        names = [
            jax.tree.unflatten(jax.tree.structure(tree), stored_names(tree, prefix))
            for tree, prefix in ((agent, "agent"), (scaling, "scaling"))
        ]
        return (names[0].policy, names[1]), (agent.policy, scaling)


def check_taught(algorithm: Any, has_teacher: bool) -> None:
    cls = algorithm_class(algorithm)
    if issubclass(cls, Distill) and not has_teacher:
        raise InvalidHyperparameter(
            f"{cls.name} learns from a trained policy: pass teacher= in Python, or --teacher on the command line."
        )
    if has_teacher and not issubclass(cls, Distill):
        raise InvalidHyperparameter(
            f"{cls.name} learns from no teacher. Use distill, or to start from another run's weights, init_from."
        )
