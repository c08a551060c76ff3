"""Join or start a Ray cluster. Ray reads its environment when it is imported, so only functions here import it."""

import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lowbit.serve import require


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """With no address, here or in RAY_ADDRESS, it is a new cluster on this machine, which ends with the block."""
    require("ray", "ray", "pyarrow")
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray's own ports on loopback
        os.environ.setdefault("RAY_worker_niceness", "0")  # the kernels' threads must not give way to other programs
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    with TemporaryDirectory(prefix="lowbit-") as folder:
        try:
            if address == "local":
                _start_local(Path(folder))
            else:
                ray.init(address, logging_level="warning")
            yield
        finally:
            ray.shutdown()


def _start_local(folder: Path) -> None:
    """Even with its reports off, Ray's head asks three clouds' metadata addresses where it runs, unless it finds a
    cluster file in its home. So it gets a home of its own, and the workers get the real one back."""
    import ray

    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    home = os.environ["HOME"] = str(Path.home())
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(folder)
    try:
        options: dict[str, Any] = {"runtime_env": {"env_vars": {"HOME": home}}, "resources": {"TPU": 0}}  # it asks too
        ray.init("local", include_dashboard=False, logging_level="warning", **options)
    finally:
        os.environ["HOME"] = home


def room(count: int, threads: int | None, uses_gpu: bool) -> tuple[int, dict[str, int]]:
    """How many of `count` copies of a model fit on the nodes that are alive, and what each asks of Ray."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def fitting(cpus: int) -> int:
        return int(sum(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if uses_gpu else count) for node in nodes))

    most = int(max(node.get("CPU", 0) for node in nodes))
    cpus = threads or next((cpus for cpus in range(most, 1, -1) if fitting(cpus) >= count), 1)
    return min(count, fitting(cpus)), {"num_cpus": cpus, "num_gpus": int(uses_gpu)}


def reserve(count: int, threads: int | None, uses_gpu: bool) -> dict[str, int]:
    """Ray would wait for ever for resources that the cluster lacks."""
    fitting, each = room(count, threads, uses_gpu)
    if fitting < count:
        needs = f"{each['num_cpus']} CPUs" + " and a GPU" * uses_gpu
        raise ValueError(f"The cluster has room for {fitting} copies of the model at {needs} each, not for {count}.")
    return each
