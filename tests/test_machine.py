import os
import types

import pytest

import canter
from canter import machine
from canter.training import backend

GB = 10**9
V1_NO_LIMIT = "9223372036854771712"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine of 64 cores and 500 GB. Call it with /proc/self/cgroup, the mounts, and the files under them."""
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: types.SimpleNamespace(total=500 * GB))

    def set_up(cgroup, mounts, files):
        lines = ["27 1 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw"]
        lines += [f"36 27 0:32 {root} {tmp_path / at} rw - {kind}" for root, at, kind in mounts]
        for name, text in {"cgroup": cgroup, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return set_up


V2 = [("/", "fs", "cgroup2 cgroup2 rw")]


def v1(root):
    mounts = [(root, name, f"cgroup cgroup rw,{name}") for name in ("cpuset", "cpu,cpuacct", "memory")]
    return "4:memory:/docker/a\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/", mounts + V2


def v1_files(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": "100000",
        f"memory/{folder}memory.limit_in_bytes": memory,
    }


JOB = {"fs/job/cpu.max": "400000 100000", "fs/job/memory.max": "8000000000", "fs/other/cpu.max": "1 100000"}
CASES = {
    "v2 container": ("0::/", V2, {"fs/cpu.max": "200000 100000", "fs/memory.max": "4000000000"}, 2, 4),
    "v2 no limit": ("0::/", V2, {"fs/cpu.max": "max 100000", "fs/memory.max": "max"}, 64, 500),
    "part of a core": ("0::/", V2, {"fs/cpu.max": "25000 100000"}, 1, 500),
    "rounded up": ("0::/", V2, {"fs/cpu.max": "125000 50000"}, 3, 500),
    "over the machine": ("0::/", V2, {"fs/cpu.max": "9900000 100000", "fs/memory.max": "900000000000"}, 64, 500),
    "on a parent": ("0::/job/step", V2, JOB | {"fs/job/step/cpu.max": "max 100000"}, 4, 8),
    "the least of two": ("0::/job/step", V2, JOB | {"fs/job/step/memory.max": "3000000000"}, 4, 3),
    "v1 container": (*v1("/docker/a"), v1_files("", "300000", "2000000000"), 3, 2),
    "v1 from the host": (*v1("/"), v1_files("", "-1", V1_NO_LIMIT) | v1_files("docker/a/", "50000", str(GB)), 1, 1),
    "v1 no limit": (*v1("/docker/a"), v1_files("", "-1", V1_NO_LIMIT), 64, 500),
}


@pytest.mark.parametrize("case", CASES)
def test_limits_of_cgroups(host, case):
    *files, cores, gigabytes = CASES[case]
    host(*files)
    assert (machine.usable_cores(), machine.usable_memory()) == (cores, gigabytes * GB)


def test_without_cgroups_the_machine_is_the_limit(host):
    assert (machine.usable_cores(), machine.usable_memory()) == (64, 500 * GB)


def test_a_buffer_that_exceeds_the_containers_memory_is_refused(host):
    host("0::/", V2, {"fs/memory.max": str(GB)})
    with pytest.raises(canter.InvalidHyperparameter, match=r"only 1\.0 GB"):
        canter.UniformReplayBuffer(10**7, 100, 1)


def test_training_starts_no_more_threads_than_the_quota_has_cores(host, monkeypatch):
    cpu = backend.find_device("cpu")
    monkeypatch.setattr(backend, "own_cpu", lambda threads, number: (threads, number))
    assert backend.fastest_for(cpu, 10**9) is cpu
    host("0::/", V2, {"fs/cpu.max": "300000 100000"})
    assert backend.fastest_for(cpu, 10**9) == (3, 0)
    assert backend.fastest_for(cpu, 10) == (1, 0)
    assert backend.side_by_side(cpu, 100) == [(1, 0), (1, 1), (1, 2)]
