"""This process's connection to Ray: a local one that stays on loopback, a cluster, or the user's own."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import cloudpickle
import jax

from canter.envs.pickling import dumps
from canter.envs.vec_env import describe_error
from canter.errors import EnvError, InvalidHyperparameter
from canter.gpu_memory import JAX_ON_CPU
from canter.training.ray.local import local_ray

POLL_SECONDS = 0.1
_CONNECT_SECONDS = 5.0


class Parcel(NamedTuple):
    """The user's objects on their way to a Ray worker, with what it takes to unpickle them there."""

    contents: bytes
    module_paths: list[str]
    home: str | None

    def open(self) -> Any:
        """Call it in the worker, before anything there uses JAX."""
        jax.config.update("jax_platforms", "cpu")  # A GPU's memory is the learner's.
        os.environ.update(JAX_ON_CPU)  # For the processes that an env starts.
        sys.path.extend(path for path in self.module_paths if path not in sys.path)
        if self.home:
            os.environ["HOME"] = self.home
        try:
            return cloudpickle.loads(self.contents)
        except Exception as error:
            raise EnvError(f"A Ray worker cannot load the env or the algorithm: {describe_error(error)}") from error


class _Connection:
    """Ray allows one in a process. It ends with its last user."""

    def __init__(self) -> None:
        self.users, self.ending = 0, contextlib.ExitStack()
        self.address: str | None = None


_connection = _Connection()


class Cluster:
    """A hold on Ray, for `n_workers` processes. With no `address` it is the user's running Ray, or else a new one."""

    def __init__(self, address: str | None, n_workers: int) -> None:
        check_ray(n_workers, address)
        import ray

        self.ray: Any = ray
        self._holds = bool(_connection.users) or not ray.is_initialized()
        if not ray.is_initialized():
            _connection.ending.enter_context(_connected(ray, address, n_workers))
            _connection.address = address
        elif address not in (ray.get_runtime_context().gcs_address, _connection.address if self._holds else None):
            raise InvalidHyperparameter(
                f"ray_address is {address!r}, but this process already uses the Ray at "
                f"{ray.get_runtime_context().gcs_address}. Close what uses that first."
            )
        _connection.users += self._holds
        self._is_own = self._holds and _connection.address is None
        if not self._is_own and (cpus := ray.cluster_resources().get("CPU", 0)) < n_workers:
            self.close()
            raise InvalidHyperparameter(f"n_workers is {n_workers}, but the Ray cluster has {cpus:g} CPUs.")

    def remote(self, code: Any, **options: Any) -> Any:
        """A class or function, as Ray runs it. Nothing competes for the CPUs of a Ray of our own."""
        return self.ray.remote(num_cpus=0 if self._is_own else 1, scheduling_strategy="SPREAD", **options)(code)

    def parcel(self, contents: Any) -> Parcel:
        try:
            return Parcel(dumps(contents), sys.path, str(Path.home()) if self._is_own else None)
        except Exception as error:
            raise EnvError(f"The env or the algorithm cannot be sent to a Ray worker: {error}") from error

    def close(self) -> None:
        holds, self._holds = self._holds, False
        _connection.users -= holds
        if holds and not _connection.users:
            _connection.ending.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def check_ray(n_workers: int, address: str | None) -> None:
    """Raise if Ray cannot be used as asked.

    Ray itself would go on trying an address that does not answer for many minutes.
    """
    if not n_workers:
        raise InvalidHyperparameter("ray_address was given, but no n_workers to run there.")
    if importlib.util.find_spec("ray") is None:
        raise InvalidHyperparameter('n_workers needs Ray: pip install ".[ray]"')
    if address is not None:
        host_and_port = _host_and_port(address)
        try:
            with socket.create_connection(host_and_port, _CONNECT_SECONDS) as head:
                if not os.environ.get("RAY_USE_TLS"):
                    _greet(head)
        except OSError as error:
            raise InvalidHyperparameter(f"No Ray cluster answers at ray_address {address}: {error}") from error


def _greet(head: socket.socket) -> None:
    """A head speaks gRPC, and so answers HTTP/2's preface with a frame of type 4. Its dashboard does not."""
    head.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    if head.makefile("rb").read(4)[3:] != b"\4":
        raise ConnectionError("another kind of server is on that port. A head's is usually 6379.")


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InvalidHyperparameter(f"ray_address must be the HOST:PORT of a cluster's head, got {address!r}.")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@contextlib.contextmanager
def _connected(ray: Any, address: str | None, n_cpus: int) -> Iterator[None]:
    constants = ray._private.ray_constants
    with contextlib.ExitStack() as ending:
        address = address or ending.enter_context(local_ray(n_cpus))
        # Ray reads this from its variable on import. While it is true, 127.0.0.1 stands for the outside address.
        ending.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = not _is_loopback(_host_and_port(address)[0])
        ending.callback(ray.shutdown)
        try:
            with _keeping_sigterm():
                ray.init(address=address, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InvalidHyperparameter(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's handler would exit without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
