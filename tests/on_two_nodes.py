"""Run by test_ray.py, inside a network namespace: python on_two_nodes.py MODEL FOLDER"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from served import client_at, fetch, wait_until

from lowbit.serve import cluster

MODEL, FOLDER, PORT, SECONDS = sys.argv[1], Path(sys.argv[2]), 8000, 180
SET_FLAGS, UP = 0x8914, 1


def ray_state():
    import ray  # only after `cluster.connected` has set its environment

    return ray.get_runtime_context().gcs_address, sum(node["Alive"] for node in ray.nodes())


@contextmanager
def second_node():
    """Gives a function that kills it."""
    from ray._private.node import Node  # `ray start` will not join a cluster that keeps to loopback
    from ray._private.parameter import RayParams

    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
    settings = RayParams(gcs_address=ray_state()[0], object_store_memory=1 << 27, include_log_monitor=False, **ports)
    node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def kill():
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    wait_until(lambda: ray_state()[1] == 2, SECONDS)
    yield kill
    wait_until(lambda: ray_state()[1] == 1, SECONDS)


@contextmanager
def lowbit(*arguments):
    command = [sys.executable, "-m", "lowbit", *map(str, arguments), "--ray-address", ray_state()[0]]
    with (log := FOLDER / f"{arguments[0]}.log").open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            yield process, log
        finally:
            process.kill()
            print(log.read_text())


def check_batch():
    source, output, count = FOLDER / "in.jsonl", FOLDER / "out.jsonl", 48
    source.write_text("".join(json.dumps({"prompt": "ab"[n % 2], "ignore_eos": True}) + "\n" for n in range(count)))
    options = ("--workers", 2, "--max-running", 1, "--lookahead", 0, "--max-new-tokens", 400)
    with second_node() as kill, lowbit("batch", MODEL, source, output, *options) as (process, log):
        wait_until(lambda: process.poll() is not None or (output.exists() and output.stat().st_size), SECONDS)
        kill()
        assert process.wait(SECONDS) == 0 and "A worker was lost" in log.read_text()
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [row["line"] for row in rows] == list(range(1, count + 1))
    assert [row["text"] for row in rows] == [rows[0]["text"], rows[1]["text"]] * (count // 2)
    return rows[0]["text"]


def check_serving(expected):
    client, options = client_at(PORT, "key", max_retries=8), ("--replicas", 2, "--port", PORT, "--api-key", "key")
    request = {"model": MODEL, "messages": [{"role": "user", "content": "a"}], "temperature": 0, "max_tokens": 400}
    request["extra_body"] = {"ignore_eos": True}
    with second_node() as kill, lowbit("serve", MODEL, *options) as (process, log):
        wait_until(lambda: process.poll() is not None or "Serving" in log.read_text(), SECONDS)
        assert fetch(PORT, "/v1/models")[0] == 401
        assert ray_state()[0].startswith("127.0.0.1:")
        with ThreadPoolExecutor(4) as pool:
            answers = [pool.submit(client.chat.completions.create, **request) for _ in range(24)]
            answers[4].result()
            kill()
        assert {answer.result().choices[0].message.content for answer in answers} == {expected}
        stream = client.chat.completions.create(**request, stream=True)
        process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected
        assert process.wait(SECONDS) == 0


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
    with socket.create_server(("127.0.0.1", 0)) as trap:  # HTTP meant for any other host would come here
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        os.environ |= {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        os.environ |= {"RAY_ADDRESS": "local", "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "HF_HUB_OFFLINE": "1"}
        os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "1500"}
        with cluster.connected(None):
            check_serving(check_batch())
        trap.setblocking(False)
        with suppress(BlockingIOError):
            raise AssertionError(f"Ray sent {trap.accept()[0].recv(200)}")


if __name__ == "__main__":
    main()
