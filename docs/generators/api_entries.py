"""The entries of reference/python.md, from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap

import paddle_trainers
from paddle_trainers import callbacks, metrics
from paddle_trainers.trainers.base import BaseTrainer

# Each section has the names that these modules define. A name goes into the first section that fits.
_SECTIONS = {
    "Benchmarks and the gate": ("api.bench",),
    "Commands": ("api.", "jobs.", "errors"),
    "Trainers": ("trainers.", "federated.trainer"),
    "Models": ("checkpoint.loading", "models.", "config.", "adapters.lora", "runners."),
    "Adapters": ("adapters.", "checkpoint.adapters"),
    "Callbacks and metrics": ("callbacks.", "metrics."),
}
_ORDER = ("Commands", "Trainers", "Models", "Adapters", "Callbacks and metrics", "Benchmarks and the gate")
_FIRST = ("finetune", "Run", "load_data", "generate", "chat", "ChatSession", "export", "ExportResult", "LlamaTrainer")
_TRAINER_METHODS = ("train", "evaluate", "predict", "prediction_step", "save_model")
# Their other documented members are internal.
_METHODS = {
    "LlamaTrainer": _TRAINER_METHODS,
    "TaskTrainer": ("objective",),
    "ATCTrainer": ("train_round",),
    "FinetuneArguments": (),
    "Quantization": (),
    "BenchmarkCallback": (),
}
_MADE_BY_A_FUNCTION = ("ChatSession",)
_LISTS = re.compile(r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)", re.MULTILINE)
_EXAMPLE = re.compile(r"(?<=\n\n)(?:    .*\n?)+")
_WIDTH = 110


def _sections() -> str:
    packages = {name: package for package in (metrics, callbacks, paddle_trainers) for name in package.__all__}
    entries: dict[str, list[str]] = {title: [] for title in _ORDER}
    for name in [*_FIRST, *sorted(packages.keys() - set(_FIRST), key=str.lower)]:
        member = getattr(packages[name], name)
        module = member.__module__.removeprefix("paddle_trainers.")
        title = next(title for title, prefixes in _SECTIONS.items() if module.startswith(prefixes))
        entries[title].append(_entry(name, member, packages[name].__name__))
    return "\n\n".join(part for title, found in entries.items() for part in (f"## {title}", *found))


def _entry(name: str, member: object, package: str) -> str:
    parts = [f"### `{name}`"]
    if package != "paddle_trainers":
        parts.append(f"From `{package}`.")
    if inspect.isfunction(member):
        return "\n\n".join([*parts, _block(_signature(name, member)), _text(member)])
    if "__init__" in vars(member) and _has_source(member.__init__) and name not in _MADE_BY_A_FUNCTION:
        parts.append(_block(_signature(name, member.__init__, returns=False)))
    parts.append(_text(member))
    for method_name in _method_names(name, member):
        method = inspect.getattr_static(member, method_name)
        title = method_name if isinstance(method, property) else _signature(method_name, method, width=None)
        parts.append(f"- `{title}`: {' '.join(_text(method).split())}")
    return "\n\n".join(parts)


def _method_names(name: str, cls: type) -> list[str]:
    if name in _METHODS or issubclass(cls, BaseTrainer):
        return list(_METHODS.get(name, ()))
    members = {key: value for key, value in vars(cls).items() if not key.startswith(("_", "on_"))}
    callables = [key for key, value in members.items() if inspect.isfunction(value) or isinstance(value, property)]
    return [key for key in callables if members[key].__doc__]


def _has_source(function: object) -> bool:
    """A dataclass's `__init__` has none."""
    return inspect.unwrap(function).__code__.co_filename.endswith(".py")


def _signature(name: str, function: object, *, returns: bool = True, width: int | None = _WIDTH) -> str:
    """With the annotations as the source writes them, which is the same on every Python."""
    function = inspect.unwrap(function)
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    nodes = definition.args
    annotations = {node.arg: node.annotation for node in ast.walk(nodes) if isinstance(node, ast.arg)}
    parameters = []
    # The arguments that every trainer passes on to PaddleNLP's are not in its source, and are shown once.
    passes_on = nodes.kwarg and name != "LlamaTrainer" and nodes.kwarg.arg not in inspect.signature(function).parameters
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or (passes_on and parameter.name not in annotations):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(each.startswith("*") for each in parameters):
            parameters.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        hint = f": {_annotation(annotations[parameter.name])}" if parameter.name in annotations else ""
        parameters.append(f"{stars}{parameter.name}{hint}{default}")
    if passes_on:
        parameters.append(f"**{nodes.kwarg.arg}")
    result = f" -> {_annotation(definition.returns)}" if returns else ""
    line = f"{name}({', '.join(parameters)}){result}"
    if width is None or len(line) <= width:
        return line
    return f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){result}"


def _annotation(node: ast.expr) -> str:
    return ast.unparse(node).strip("'").replace("os.PathLike[str]", "PathLike")


def _text(member: object) -> str:
    """A docstring as Markdown."""
    if not member.__doc__:
        raise SystemExit(f"{member} is public, and needs a docstring.")
    text = _LISTS.sub(_list, inspect.cleandoc(member.__doc__))
    text = _EXAMPLE.sub(lambda match: _block(textwrap.dedent(match[0]).strip()) + "\n", text)
    text = re.sub(r"docs/reference/([\w-]+\.md)", r"[\1](\1)", text)
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", text).strip()


def _list(match: re.Match[str]) -> str:
    items = re.findall(r"^([\w*, ]+): (.*(?:\n .*)*)", textwrap.dedent(match[2]), re.MULTILINE)
    lead = "Raises " if match[1] == "Raises" else ""
    return "".join(f"- {lead}`{name}`: {' '.join(meaning.split())}\n" for name, meaning in items)


def _block(code: str) -> str:
    return f"```text\n{code}\n```"


PARTS = {"api": _sections}
