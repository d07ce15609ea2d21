"""This process's Python, and how to start another process on the same copy of remotetune."""

import sys

from remotetune.installation import PACKAGE


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def python_command(module: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """A command that calls `main` in one of our modules, from the copy that is running now."""
    # -P keeps the working folder off the path, where a user's json.py would shadow the real one.
    code = (
        "import sys; sys.path.insert(0, sys.argv.pop(1)); import remotetune; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [python, "-P", "-u", "-c", code, *map(str, (PACKAGE.parent, *arguments))]
