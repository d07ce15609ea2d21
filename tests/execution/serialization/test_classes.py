"""A script's classes are the same in the job as at home, and when they come back."""

import sys

from tests import programs

SCRIPT = """
    import abc, collections, dataclasses, datetime, enum, functools, pickle, threading, typing
    from decimal import Decimal
    from typing import Optional
    import pydantic
    import only_here
    from remotetune import remote

    T, P = typing.TypeVar("T"), typing.ParamSpec("P")
    Id, Rows, LOCK = typing.NewType("Id", int), list[Decimal], threading.Lock()

    class Optimiser(enum.StrEnum):
        ADAM = enum.auto()
        DEFAULT = "adam"
        @classmethod
        def _missing_(cls, value):
            return FALLBACK
    FALLBACK = Optimiser.ADAM

    class Stage(enum.Flag, boundary=enum.KEEP):
        NONE, TRAIN, EVAL, BOTH, TEST = 0, 1, 2, 3, 8

    class Sized(enum.Enum):
        def __init__(self, layers, width):
            self.layers = layers

    class Size(Sized):
        SMALL = 2, 64

    class Level(int, enum.Enum):
        def __new__(cls, number, label):
            member = int.__new__(cls, number)
            member._value_, member.twice = label, 2 * number
            cls._value2member_map_[number] = member
            return member
        LOW = 1, "low"

    class Odd(enum.Enum):
        UNSET, LIST, name = object(), [1], 3

    class Day(datetime.date, enum.Enum):
        FIRST = 2020, 1, 2

    @dataclasses.dataclass
    class Shape:
        width: int

    class Preset(Shape, enum.Enum):
        WIDE = 9

    @dataclasses.dataclass(frozen=True, slots=True)
    class Score:
        loss: float
        best: float = 1.0
        tags: tuple = dataclasses.field(default_factory=tuple)
        def is_known(self):
            return self in KNOWN
    KNOWN = {Score(0.5)}

    class Slotted:
        __slots__ = ("a", "__b", "__weakref__")
        def __init__(self):
            self.a, self.__b = 1, 2
        def __eq__(self, other):
            return (self.a, self.__b) == (other.a, other.__b)

    class Point(typing.NamedTuple, typing.Generic[T]):
        x: T
        y: "Decimal" = 2

    class Row(typing.TypedDict, total=False):
        text: typing.Required[str]

    class Scored(Row):
        score: "Optional[Id]"

    class OnlyNamed:
        size: "Rows"

    @dataclasses.dataclass
    class Options:
        more: list["OnlyNamed"]
        call: "typing.Callable[P, int]"

    class Locked:
        def lock(self):
            return LOCK

    def hinted(rows: "Rows") -> "Optional[int]": ...

    def unsendable(a: "only_here.Thing", b: "Locked"):
        return 1

    class Base(abc.ABC, typing.Generic[T]):
        kinds = {}
        def __init_subclass__(cls, key):
            super().__init_subclass__()
            Base.kinds[key] = cls
        @abc.abstractmethod
        def size(self): ...

    class shared(property): ...

    class Corpus(Base[int], key="corpus"):
        class Part:
            pass
        @functools.cached_property
        def size(self):
            return [4]
        @shared
        def half(self):
            return 2
        @functools.singledispatchmethod
        def add(self, other):
            return "any"
        @add.register
        def _(self, other: int):
            return "int"

    class Checked(type):
        def __new__(meta, name, bases, namespace):
            namespace["upper"] = namespace["tag"].upper()
            return super().__new__(meta, name, bases, namespace)

    class Tagged(metaclass=Checked):
        tag = "a"

    @typing.runtime_checkable
    class HasSize(typing.Protocol):
        def size(self): ...

    @functools.singledispatch
    def show(value):
        return "any"

    @show.register
    def _(value: list):
        return [show(each) for each in value]

    class Box(pydantic.BaseModel, typing.Generic[T]):
        item: T
        optimiser: Optimiser = Optimiser.DEFAULT
        _seen: int = 3
        @pydantic.field_validator("item")
        @classmethod
        def doubled(cls, item):
            return 2 * item

    class IntBox(Box[int]): ...

    def fails(function, *arguments):
        try:
            function(*arguments)
        except Exception as error:
            return type(error)

    CHECKS = {
        "aliases": lambda: (dict(Optimiser.__members__), Optimiser("?"), f"{Optimiser.DEFAULT}"),
        "flags": lambda: (Stage["BOTH"], Stage.NONE, ~Stage.TRAIN, Stage(17), list(Stage)),
        "members": lambda: (Size.SMALL.layers, Size((2, 64)), Preset.WIDE.width, Day.FIRST.day),
        "own new": lambda: (Level.LOW + 1, Level.LOW.twice, Level("low"), Level(1)),
        "odd values": lambda: (list(Odd), Odd([1])),
        "slots": lambda: (Score(0.5), Score(0.5).is_known(), Slotted(), KNOWN),
        "no dict": lambda: fails(setattr, Slotted(), "c", 1),
        "no default": lambda: dataclasses.fields(Score)[0].default is dataclasses.MISSING,
        "tuple": lambda: (Point(1), Point[int](1)._replace(y=3), typing.get_type_hints(Point)),
        "dict": lambda: (Scored.__required_keys__, str(typing.get_type_hints(Scored))),
        "hints": lambda: [str(typing.get_type_hints(each)) for each in (Options, hinted)],
        "hints that stay": lambda: unsendable(1, 2),
        "abstract": lambda: (fails(Base), Base.kinds, isinstance(Corpus(), HasSize)),
        "properties": lambda: ((one := Corpus()).size is one.size, one.half),
        "nested": lambda: (Corpus.Part.__qualname__, pickle.loads(pickle.dumps(Corpus.Part))),
        "metaclass": lambda: (Tagged.upper, type(Tagged)),
        "dispatch": lambda: (show([1, [2]]), Corpus().add(1), Corpus().add("")),
        "pydantic": lambda: (IntBox(item="2"), IntBox(item=1)._seen, fails(IntBox)),
    }
    NEWER

    def made_there():
        class Unit(enum.Enum):
            STEP = DEFAULT = 1
        @dataclasses.dataclass(slots=True)
        class Late(Shape):
            unit: Unit
        return Late(1, Unit.DEFAULT)

    def job(mode: "typing.Literal['private']"):
        assert "private" not in globals()
        return {name: check() for name, check in CHECKS.items()}, made_there()

    private = "named only by chance"
    there, late = remote(job)("private")
    print({name: there[name] for name, check in CHECKS.items() if there[name] != check()})
    print(late.width, *type(late.unit).__members__, hasattr(Base.kinds["corpus"], "half"))
"""
SINCE_3_12 = """
    type Pair[K] = tuple[K, K]
    @dataclasses.dataclass(slots=True)
    class Stack[V]:
        top: Pair[V]
    CHECKS["parameters"] = lambda: (Stack[int]((1, 2)), str(Pair.__value__))
"""


def test_every_kind_of_class_behaves_in_the_job_as_it_does_here():
    script = SCRIPT.replace("NEWER", SINCE_3_12 if sys.version_info >= (3, 12) else "")
    files = {"only_here.py": "class Thing: ...", ".remotetuneignore": "only_here.py"}
    programs.write({"main.py": script, **files})
    assert programs.python("main.py").splitlines() == ["{}", "1 STEP DEFAULT True"]
