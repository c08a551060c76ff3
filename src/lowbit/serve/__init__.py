"""Many requests on one model: an OpenAI-compatible server, files of prompts, and both on Ray."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ImportError(f"This needs {missing[0]}. Install it with: pip install 'lowbit[{extra}]'")
