"""This process's Python and its copy of remotetune, and how to start another such process."""

import sys
from pathlib import Path


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def package_root() -> Path:
    """The folder from which this copy of remotetune was imported."""
    return Path(__file__).parents[2]


def python_command(module: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """A command that calls `main` in one of our modules, from the copy that is running now."""
    # -P keeps the working folder off the path, where a user's json.py would shadow the real one.
    code = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import remotetune; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [python, "-P", "-u", "-c", code, *map(str, (package_root(), *arguments))]
