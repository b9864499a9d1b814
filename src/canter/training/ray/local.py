"""A Ray on this machine that stays on loopback and tells no one of itself.

A fresh interpreter starts it, since Ray forks, which JAX's threads may not survive. That ends it when its own input
closes, so none of it can outlive the parent.
"""

import contextlib
import logging
import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from canter.errors import EnvError


@contextlib.contextmanager
def local_ray(n_cpus: int) -> Iterator[str]:
    """Start a local Ray, and give its address."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()  # As `ray.init` does, but in the real home, where this process looks for it.
    command = [sys.executable, "-P", __file__, str(n_cpus)]
    # Its own session keeps the terminal's Ctrl-C from it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as keeper:
        assert keeper.stdout
        if not (address := keeper.stdout.readline().decode().strip()):
            raise EnvError("A local Ray could not be started. Its own message is above.")
        yield address


def _keep(n_cpus: int) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with tempfile.TemporaryDirectory(prefix="canter-ray-") as home:
        # Unless it finds this file, Ray asks three clouds' metadata servers where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n", encoding="utf-8")
        Path(home, ".ray").symlink_to(Path.home() / ".ray")
        os.environ.update(
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Otherwise 127.0.0.1 stands for the machine's outside address.
        )
        import ray

        try:
            ray.init(
                address="local",
                _node_ip_address="127.0.0.1",
                include_dashboard=False,
                resources={"TPU": 0},  # Counting them would ask a metadata server too.
                num_cpus=n_cpus,
                num_gpus=0,
                logging_level=logging.ERROR,
            )
            print(ray.get_runtime_context().gcs_address, file=replies, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    _keep(int(sys.argv[1]))
