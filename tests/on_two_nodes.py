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
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--address", ray_state()[0], "--block"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as node:

        def kill():
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        try:
            wait_until(lambda: ray_state()[1] == 2, SECONDS)
            yield kill
        finally:
            kill()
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
    source, output, count = FOLDER / "in.jsonl", FOLDER / "out.jsonl", 64
    source.write_text("".join(json.dumps({"prompt": "ab"[n % 2], "ignore_eos": True}) + "\n" for n in range(count)))
    options = ("--workers", 2, "--max-running", 1, "--max-new-tokens", 200)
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
    request = {"model": MODEL, "messages": [{"role": "user", "content": "a"}], "temperature": 0, "max_tokens": 200}
    request["extra_body"] = {"ignore_eos": True}
    with second_node() as kill, lowbit("serve", MODEL, *options) as (process, log):
        wait_until(lambda: process.poll() is not None or "Serving" in log.read_text(), SECONDS)
        assert fetch(PORT, "/v1/models")[0] == 401
        listeners = [each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        assert {host.removeprefix("::ffff:") for host, _ in listeners} <= {"127.0.0.1", "::1"}, listeners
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
        os.environ |= {
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
            "RAY_health_check_period_ms": "500",
            "HF_HUB_OFFLINE": "1",
        }
        os.environ |= {"RAY_health_check_initial_delay_ms": "0", "RAY_ADDRESS": "local"}
        with cluster.connected(None):
            del os.environ["RAY_ADDRESS"]
            check_serving(check_batch())
        trap.setblocking(False)
        with suppress(BlockingIOError):
            raise AssertionError(f"Ray sent {trap.accept()[0].recv(200)}")


if __name__ == "__main__":
    main()
