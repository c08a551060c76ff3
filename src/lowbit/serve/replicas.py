"""Copies of the server behind Ray Serve. Import this only inside `cluster.connected`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastapi import FastAPI
from ray import serve

from lowbit.serve.app import DRAIN_SECONDS, create_app
from lowbit.serve.service import Service
from lowbit.serve.settings import Settings

NAME = "lowbit"
QUIET = {"enable_access_log": False, "log_level": "WARNING"}


class Replica:
    def __init__(self, load: Callable[[], Service], api_key: str | None) -> None:
        self._service, self._api_key = load(), api_key

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._api_key)

    def check_health(self) -> None:
        self._service.check_health()


@contextmanager
def deployed(
    load: Callable[[], Service],
    settings: Settings,
    address: tuple[str, int],
    api_key: str | None,
    count: int,
    resources: dict[str, int],
) -> Iterator[None]:
    """The head node listens at `address`. Leaving the block finishes the requests in hand."""
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=count,
        ray_actor_options=resources,
        max_ongoing_requests=2 * (settings.max_running + settings.max_queue),  # so that a full replica says 429 itself
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        max_constructor_retry_count=2,
        logging_config=QUIET,
    )
    serve.start(proxy_location="HeadOnly", http_options={"host": address[0], "port": address[1]}, logging_config=QUIET)
    if NAME in serve.status().applications:
        raise ValueError(f"The cluster already runs an application called {NAME}. Stop it first.")
    try:
        try:
            serve.run(deployment.bind(load, api_key), name=NAME)
        except RuntimeError as error:
            raise ValueError(f"The replicas did not start. {error}") from error
        yield
    finally:
        serve.delete(NAME)
        if not serve.status().applications:
            serve.shutdown()
