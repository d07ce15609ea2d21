"""Writes settings.md and api.md from the code: `python docs/generate.py`."""

import dataclasses
import enum
import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_overloads

import remotetune
from remotetune import errors, recipes, targets
from remotetune.recipes.config.tuning_config import RemoteOptions, setting_fields

SETTINGS = Path(__file__).with_name("settings.md")
API = Path(__file__).with_name("api.md")
# A page's own text ends with this line.
MARK = "<!-- The rest is written by docs/generate.py. -->\n"

_WORDS = {str: "text", int: "integer", float: "number", bool: "true or false"}
_HEADER = "| Setting | Takes | Default | Meaning |\n|---|---|---|---|\n"
_RUN, _PLACE = "The run", "Where it runs"
_INTRODUCTIONS = {_PLACE: "These are the [options of `@remote`](remote.md#options).\n\n"}

_MODULES = {remotetune: "", recipes: "recipes.", targets: "targets."}
# Users make these, and use none of their methods. Other classes are only handed to them.
_CONSTRUCTED = (remotetune.Data, remotetune.TuningConfig, targets.ShellTarget)
_SEE = {
    "TuningConfig": "[Settings](settings.md) lists every field.",
    "Plan": "[The plan](plan.md#the-fields-of-a-plan) explains each field.",
    "TuningResult": "[The output folder](tuning.md#the-output-folder) lists the files and metrics.",
}


def settings_page() -> str:
    tables = {_RUN: "", _PLACE: ""}
    for name, field in setting_fields().items():
        section = name.rpartition(".")[0] or (
            _PLACE if name in RemoteOptions.model_fields else _RUN
        )
        cells = f"`{name}`", _kind(field.annotation), _default(field.default), field.description
        row = " | ".join((cell or "").replace("|", r"\|") for cell in cells)
        tables[section] = tables.get(section, "") + f"| {row} |\n"
    written = (
        f"\n## {title}\n\n{_INTRODUCTIONS.get(title, '')}{_HEADER}{rows}"
        for title, rows in tables.items()
    )
    return _own_text(SETTINGS) + "".join(written)


def _kind(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kind(parts[0])
    if origin is Literal:
        return ", ".join(map(_code, parts))
    if origin in (Union, UnionType):
        return " or ".join(_kind(part) for part in parts if part is not NoneType)
    if origin is Callable:
        return "functions"
    if origin is tuple:
        return f"list of {_kind(parts[0])}"
    if origin is dict:
        keys = f", by {_kind(parts[0])}" if parts[0] is not str else ""
        return f"object of {_kind(parts[1])}{keys}"
    return _WORDS.get(annotation, "objects" if isinstance(annotation, type) else "anything")


def _default(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(_code, value))
    return "" if value in (None, {}) else _code(value)


def _code(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def api_page() -> str:
    parts = []
    for module in _MODULES:
        objects = list(public_objects(module))
        titles = {name: f"class {name}" if inspect.isclass(one) else name for name, one in objects}
        index = (
            f"[`{name}`](#{titles[name].lower().replace('.', '').replace(' ', '-')})"
            for name, _ in objects
        )
        parts += [f"## {module.__name__}", ",\n".join(index)]
        for name, one in objects:
            parts += [f"### {titles[name]}", *_entry(name, one)]
            for member, value in public_members(name, one):
                parts += [f"#### {member}", *_entry(member, value)]
    rows = (
        f"| `{name}` | {', '.join(f'`{base.__name__}`' for base in kind.__bases__)} | "
        f"{' '.join(docstring(kind).split())} |"
        for name, kind in public_errors()
    )
    table = "\n".join(["| Class | Derives from | Meaning |", "|---|---|---|", *rows])
    parts += ["## remotetune.errors", "[Common errors](errors.md) has the remedies.", table]
    return _own_text(API) + "\n" + "\n\n".join(filter(None, parts)) + "\n"


def public_objects(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Functions first. A class that only a field of another gives out follows that one."""
    found = {name: getattr(module, name) for name in module.__all__}
    for name, one in sorted(found.items(), key=lambda item: inspect.isclass(item[1])):
        if not inspect.ismodule(one) and one is not errors.RemoteTuneError:
            yield _MODULES[module] + name, one
        for field in _fields(one):
            for part in get_args(field.type):
                if dataclasses.is_dataclass(part) and part not in found.values():
                    yield _type(part), part


def public_members(name: str, one: Any) -> Iterator[tuple[str, Any]]:
    if inspect.isfunction(one) or one in (*_CONSTRUCTED, targets.Target):
        return
    for member, value in vars(one if inspect.isclass(one) else type(one)).items():
        is_public = not member.startswith("_") or (member == "__call__" and inspect.isclass(one))
        if is_public and (inspect.isfunction(value) or isinstance(value, property)):
            yield f"{name}.{member}", value


def public_errors() -> list[tuple[str, type]]:
    classes = ((name, kind) for name, kind in vars(errors).items() if inspect.isclass(kind))
    return [(name, kind) for name, kind in classes if issubclass(kind, Exception)]


def docstring(one: Any) -> str:
    """Its own: none that is inherited, or that `dataclass` makes from the signature."""
    text = _function(one).__doc__ or ""
    is_made_up = inspect.isclass(one) and text.startswith(f"{one.__name__}(")
    return "" if is_made_up else inspect.cleandoc(text)


def _function(one: Any) -> Any:
    """`run_tuning` is an object, so that it can have methods."""
    is_plain = inspect.isfunction(one) or inspect.isclass(one) or isinstance(one, property)
    return one if is_plain else type(one).__call__


def _entry(name: str, one: Any) -> list[str]:
    if isinstance(one, property):
        lines = [f"{name}: {_type(one.fget.__annotations__['return'])}"]
    elif isinstance(one, enum.EnumType):
        lines = [f"{key} = {json.dumps(value)}" for key, value in one.__members__.items()]
    elif one in (*_CONSTRUCTED, recipes.Trainer):
        lines = [_signature(name, one.__init__).removesuffix(" -> None")]
    elif inspect.isclass(one):
        lines = [f"{field.name}: {_type(field.type)}" for field in _fields(one)]
    else:
        lines = [_signature(name, _function(one))]
    code = "\n".join(["```pyi", *lines, "```"]) if lines else ""
    text = _markdown(docstring(one))
    lists_fields = inspect.isclass(one) and one not in (*_CONSTRUCTED, recipes.Trainer)
    return [*((text, code) if lists_fields else (code, text)), _SEE.get(name, "")]


def _fields(one: Any) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(one) if dataclasses.is_dataclass(one) else ()
    return [field for field in fields if not field.name.startswith("_")]


def _signature(name: str, function: Any) -> str:
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            words.append(str(parameter.replace(annotation=parameter.empty)))
            continue
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        words.append(f"{parameter.name}: {_type(parameter.annotation)}{default}")
        if parameter.kind is parameter.POSITIONAL_ONLY:
            words = [*(word for word in words if word != "/"), "/"]
    start = f"{'async ' * inspect.iscoroutinefunction(function)}{name}("
    returns = _type(_returned(function))
    line = f"{start}{', '.join(words)}) -> {returns}"
    if len(line) > 100:
        line = "\n".join([start, *(f"    {word}," for word in words), f") -> {returns}"])
    return line.replace("'", '"')


def _returned(function: Any) -> Any:
    """That of the first overload, since the implementation's own is too wide to say anything."""
    # Overloads are kept under the defining module, and a public function's `__module__` hides that.
    module = function.__globals__["__name__"]
    overloads = get_overloads(
        SimpleNamespace(__module__=module, __qualname__=function.__qualname__)
    )
    return [*overloads, function][0].__annotations__["return"]


def _type(annotation: Any) -> str:
    """Without modules' paths, which are private and differ between versions of Python."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        # Only the built-in loop has batches to give.
        return " | ".join(name for name in map(_type, parts) if name != "Batch")
    if origin is Callable:
        return "Callable"
    if getattr(origin, "__name__", "") == "ndarray":
        return "ndarray"
    if origin:
        return f"{_type(origin)}[{', '.join(map(repr if origin is Literal else _type, parts))}]"
    return "None" if annotation in (None, NoneType) else str(annotation.__name__)


def _markdown(text: str) -> str:
    """Turns a docstring's sections, such as `Args:`, into lists."""
    text = re.sub(r"^(\w+):\n(?=    )", r"**\1**\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^    ([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^    ", "", text, flags=re.MULTILINE)


def _own_text(path: Path) -> str:
    return path.read_text(encoding="utf-8").partition(MARK)[0] + MARK


if __name__ == "__main__":
    SETTINGS.write_text(settings_page(), encoding="utf-8")
    API.write_text(api_page(), encoding="utf-8")
