"""`lowbit serve`."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

from lowbit.serve import cluster, require
from lowbit.serve.settings import Settings

if TYPE_CHECKING:
    from lowbit.serve.service import Service


def settings_of(arguments: Namespace) -> Settings:
    require("serve", "fastapi", "llguidance", "prometheus_client", "uvicorn")
    return Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})


def load_service(arguments: Namespace) -> "Service":
    from transformers import AutoProcessor

    from lowbit.cli.loading import load_model, set_up
    from lowbit.hf.load import load_tokenizer
    from lowbit.serve.service import Service

    set_up(arguments)
    model = load_model(arguments, with_images=None)
    load_processor = AutoProcessor.from_pretrained if "image" in model.input_modalities else load_tokenizer
    processor = load_processor(arguments.model, trust_remote_code=arguments.trust_remote_code)
    return Service(model, processor, arguments.name or arguments.model, settings_of(arguments))


def on_cluster(arguments: Namespace, count: int) -> tuple[Callable[[], "Service"], dict[str, int]]:
    """How each of `count` copies loads its service, and what it asks of Ray."""
    if ":" in arguments.device:
        raise ValueError("Ray gives each copy a device of its own, so --device takes no index here.")
    resources = cluster.reserve(count, arguments.threads, arguments.device != "cpu")
    model = str(Path(arguments.model).absolute()) if Path(arguments.model).exists() else arguments.model
    own = {"model": model, "name": arguments.name or arguments.model, "threads": resources["num_cpus"]}
    return partial(load_service, Namespace(**vars(arguments) | own)), resources


def serve(arguments: Namespace) -> None:
    settings, api_key = settings_of(arguments), arguments.api_key
    api_key = os.environ.get("LOWBIT_API_KEY") if api_key is None else api_key
    if api_key == "":
        raise ValueError("The API key is empty. Give one, or leave out --api-key and LOWBIT_API_KEY.")
    if arguments.ray_address and not arguments.replicas:
        raise ValueError("--ray-address goes with --replicas.")
    if arguments.replicas:
        return _serve_replicas(arguments, settings, api_key)
    from lowbit.serve import app

    with app.reserve(arguments.host, arguments.port) as listener:
        service = load_service(arguments)
        listener.listen()
        host, port, *_ = listener.getsockname()
        _announce(service.name, host, port, api_key)
        app.run(service, listener, api_key)


def _serve_replicas(arguments: Namespace, settings: Settings, api_key: str | None) -> None:
    if not arguments.port:
        raise ValueError("--replicas needs a port other than 0.")
    with cluster.connected(arguments.ray_address):
        from lowbit.serve.replicas import deployed

        load, resources = on_cluster(arguments, arguments.replicas)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        with deployed(load, settings, (arguments.host, arguments.port), api_key, arguments.replicas, resources):
            _announce(arguments.name or arguments.model, arguments.host, arguments.port, api_key)
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(1)


def _announce(name: str, host: str, port: int, api_key: str | None) -> None:
    is_private = host == "localhost"
    with suppress(ValueError):
        is_private = ip_address(host).is_loopback
    if not (is_private or api_key):
        print("There is no API key, so anyone who can reach this address can use the model.", file=sys.stderr)
    print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True)
