"""Type name -> class, by kind. A class's constructor is its schema: each argument is a recipe key."""

import importlib
import importlib.util
import inspect
import sys
import traceback
import typing
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import ConfigDict, create_model

from mindtrain.config.schema import Component, Section, parse
from mindtrain.config.upstream import set_aside
from mindtrain.errors import InputError, Problems, suggestion

Class = TypeVar("Class", bound=type)

# Where each kind's own classes register themselves; imported on first use, as most import MindSpore.
_HOMES = {
    "model": "mindtrain.models",
    "config": "mindtrain.models",
    "dataset": "mindtrain.data",
    "loader": "mindtrain.data",
    "handler": "mindtrain.data",
    "tokenizer": "mindtrain.data",
    "processor": "mindtrain.data",
    "transform": "mindtrain.data",
    "template": "mindtrain.data",
    "task": "mindtrain.tasks",
    "trainer": "mindtrain.training.trainer",
    "wrapper": "mindtrain.training.step",
    "optimizer": "mindtrain.training.optimizers",
    "schedule": "mindtrain.training.optimizers.schedules",
    "callback": "mindtrain.training.callbacks",
    "metric": "mindtrain.metrics",
}
_classes: dict[str, dict[str, type]] = {kind: {} for kind in _HOMES}
_registrars: dict[tuple[str, str], tuple[str, ModuleType]] = {}
"""For a kind and a name, the module whose import registered it. That need not be the one that defines the class."""


def register(kind: str, *names: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers under `names`, or else under the class's own name."""
    if kind not in _HOMES:
        raise InputError(f"Cannot register a class of kind '{kind}'. {suggestion(kind, _HOMES)}")

    def decorate(cls: Class) -> Class:
        taken = _classes[kind] if cls.__module__.startswith("mindtrain.") else registered(kind)
        for name in names or (cls.__name__,):
            if name in taken:
                first = taken[name]
                raise InputError(f"The {kind} '{name}' is already registered, by {first.__module__}.{first.__name__}.")
            taken[name] = cls
            if registrar := _module_being_run():
                _registrars[kind, name] = registrar
        return cls

    return decorate


def _module_being_run() -> tuple[str, ModuleType] | None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = sys.modules.get(name := frame.f_globals.get("__name__", ""))
        if frame.f_code.co_name == "<module>" and module is not None and vars(module) is frame.f_globals:
            return name, module
    return None


def registered(kind: str) -> dict[str, type]:
    importlib.import_module(_HOMES[kind])
    return _classes[kind]


def name_of(kind: str, cls: type) -> str:
    return next(name for name, known in registered(kind).items() if known is cls)


def choices(kind: str) -> str:
    """Return one name for each class of this kind, to list in an error."""
    return ", ".join(sorted({name_of(kind, cls) for cls in registered(kind).values()}))


def lookup(kind: str, name: str, key: str) -> type:
    """Return the class called `name`, ours or else MindFormers'; `key` says where the recipe asked for it."""
    classes = registered(kind)
    if name in classes:
        return classes[name]
    if not name:
        raise InputError(f"{key}: this key is required. Choose from: {choices(kind)}.")
    their_classes = importlib.import_module("mindtrain.compat.their_classes")
    if name in (theirs := their_classes.usable_classes(kind)):
        return their_classes.adapted(kind, name, theirs[name])
    advice = suggestion(name, {*classes, *theirs})
    if key.endswith(".type") and not advice.endswith("?"):
        advice += " A class of your own, even one that auto_register names, is imported only from register_path."
    raise InputError(f"{key}: unknown {kind} type '{name}'. {advice.strip()}")


def constructor_arguments(cls: type) -> tuple[dict[str, tuple[Any, Any]], bool]:
    """Return each constructor argument's type and default, and whether any other key is taken too.

    A constructor with **kwargs is taken to hand them to its base class's.
    """
    found: dict[str, tuple[Any, Any]] = {}
    constructors = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    for constructor in constructors:
        hints = typing.get_type_hints(constructor, include_extras=True)
        _, *arguments = inspect.signature(constructor).parameters.values()
        for argument in arguments:
            if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
                default = ... if argument.default is argument.empty else argument.default
                found.setdefault(argument.name, (hints.get(argument.name, Any), default))
        if all(argument.kind is not argument.VAR_KEYWORD for argument in arguments):
            return found, False
    return found, bool(constructors)


def options(kind: str, component: Component, key: str, provided: tuple[str, ...] = ()) -> dict[str, Any]:
    """Check a component's keys against its class without building it; return them as typed arguments."""
    cls = lookup(kind, component.type, f"{key}.type")
    arguments, takes_any_key = constructor_arguments(cls)
    fields: dict[str, Any] = {name: described for name, described in arguments.items() if name not in provided}

    class Arguments(Section):
        model_config = ConfigDict(extra="allow" if takes_any_key else "forbid", arbitrary_types_allowed=True)

    schema = create_model(cls.__name__, __base__=Arguments, **fields)
    problems = Problems()
    with problems.collect():
        parsed = parse(schema, set_aside(component.options, key, cls.__name__, problems), key)
    problems.raise_any()
    return dict(parsed)


def build(kind: str, component: Component, key: str, **provided: Any) -> Any:
    """Build a component. Of `provided`, it receives the arguments that its constructor names."""
    cls = lookup(kind, component.type, f"{key}.type")
    wanted = {name: value for name, value in provided.items() if name in constructor_arguments(cls)[0]}
    return cls(**options(kind, component, key, tuple(provided)), **wanted)


@dataclass
class _UserFolder:
    root: Path
    earlier: frozenset[str]
    """The modules that the process had before. They are the program's own, even if their files are here."""
    extends_path: bool
    sources: dict[Path, bytes | None] = field(default_factory=dict)

    def modules(self) -> dict[str, Path]:
        """Return those that came from this folder. An environment or a checkout inside it has other names."""
        found = {}
        for name, module in list(sys.modules.items()):
            top, attributes = name.partition(".")[0], getattr(module, "__dict__", {})
            if top not in self.earlier:
                place = Path(attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), ""))
                is_own_file = place.parent == self.root and top in (place.stem, _private_name(place))
                if is_own_file or place.is_relative_to(self.root / top):
                    found[name] = place
        return found

    def has_changed(self) -> bool:
        files = {*self.sources, *self.root.glob("*.py")}
        return any(file not in self.sources or _source(file) != self.sources[file] for file in files)

    def forget(self) -> None:
        for name in self.modules():
            del sys.modules[name]
        for (kind, name), (module_name, module) in list(_registrars.items()):
            if sys.modules.get(module_name) is not module:
                del _classes[kind][name], _registrars[kind, name]
        if self.extends_path and str(self.root) in sys.path:
            sys.path.remove(str(self.root))


user_folders: dict[str, _UserFolder] = {}
"""The last one that `import_user_code` imported, for a child process to import too."""


def import_user_code(folder: str) -> None:
    """Import every .py file in `folder`, so that its classes register themselves. If one fails, none is left.

    A run names one folder, so this one takes the place of the last. It is imported again only if it has changed.
    """
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"register_path: '{folder}' is not a folder.")
    if str(root) in user_folders and not user_folders[str(root)].has_changed():
        return
    forget_user_code()
    user_folders[str(root)] = imported = _UserFolder(root, frozenset(sys.modules), str(root) not in sys.path)
    if imported.extends_path:
        sys.path.append(str(root))  # its files may import each other
    importlib.invalidate_caches()
    # Cached bytecode would hide a correction that keeps a file's size and comes within a second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        for file in (files := sorted(root.glob("*.py"))):
            _import_file(file)
    except BaseException:
        forget_user_code()
        raise
    finally:
        sys.dont_write_bytecode = writes_none
    imported.sources = {file: _source(file) for file in (*files, *imported.modules().values())}


def forget_user_code() -> None:
    """Undo `import_user_code`: its modules, the classes that they registered, and its entry in `sys.path`."""
    while user_folders:
        user_folders.popitem()[1].forget()


def _import_file(file: Path) -> None:
    # A file named like an installed module must neither shadow it nor be skipped for it.
    found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() and file.stem[0] != "_" else None
    name = file.stem if found is not None and found.origin == str(file) else _private_name(file)
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"register_path: importing {file} failed: {type(error).__name__}: {error}") from error


def _private_name(file: Path) -> str:
    return f"registered_{zlib.crc32(bytes(file)):08x}"


def _source(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
