"""Puts the declared options into a public function's signature and docstring, for help() and Tab completion.

Type checkers cannot see that, so scripts/reference.py writes the same parameters to option_types.py.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from typing import Any, TypeVar, cast

from streamidx import option_parsers
from streamidx.errors import StreamidxError
from streamidx.execution.progress import show_progress_bars
from streamidx.messages import find_user_texts, translate_flags
from streamidx.options import Options, Running, get_choices, parse_memory_size, reject_unknown_keywords

Function = TypeVar("Function", bound=Callable[..., Any])

# The parsers that accept more than the type that they return.
_ACCEPTED_TYPES: dict[Callable[[Any], Any], str] = {
    option_parsers.parse_strings: "str | Iterable[str]",
    option_parsers.parse_comma_separated: "str | Iterable[str]",
    option_parsers.parse_boosts: "Mapping[str, int] | str | Iterable[str]",
    option_parsers.parse_column_formats: "Mapping[str, str] | str | Iterable[str]",
    option_parsers.parse_conditions: "str | Expression | Sequence[str | Expression]",
    option_parsers.parse_name_or_words: "str | PathLike[str] | Iterable[str]",
    option_parsers.parse_pattern: "str | Pattern[str]",
    option_parsers.parse_range: "tuple[int, int] | int | str",
    parse_memory_size: "int | str",
}
# Parameters that mean the same in most functions.
_DESCRIPTIONS = {
    "path": "the index's directory",
    "index": "an Index, or its directory",
    "sources": "a path, glob, directory, URL, table, data frame, iterable of dicts or `texts(...)`, or a list of those",
    "overwrite": "if True, replace an output that exists",
    "progress": "True shows tqdm bars; a function is called with updates that have `stage`, `done`, `total` and `unit`",
    "query": "plain text to rank the documents by",
    "id": "a document's id",
    "k": "the maximum number of results",
    "offset": "the number of best hits to skip",
}
_DOCSTRING_WIDTH = 100


class _Verbatim(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


# The default of an option whose value the index has stored.
INHERITED = _Verbatim("<as in the index>")


def public(
    *groups: type[Options], inherited: type[Options] | None = None, **descriptions: str
) -> Callable[[Function], Function]:
    """Declare that a function's `**options` are the fields of `groups`, and `progress` if one of them is `Running`.

    The fields of `inherited` default to the index's values. `descriptions` document the function's own parameters.
    The function receives only known keywords, and a callback in place of `progress=True`.
    """
    all_groups = (inherited, *groups) if inherited else groups
    fields = {field.name: field for group in all_groups for field in dataclasses.fields(group)}
    descriptions = _DESCRIPTIONS | {name: _describe_field(field) for name, field in fields.items()} | descriptions

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = {
            name: parameter.replace(annotation=_format_annotation(parameter.annotation))
            for name, parameter in signature.parameters.items()
            if parameter.kind is not Parameter.VAR_KEYWORD
        }
        for group in all_groups:
            for parameter in iter_option_parameters(group, is_inherited=group is inherited):
                parameters.setdefault(parameter.name, parameter)
        names = parameters.keys() - {"self"}

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                if not keywords:
                    return function(*arguments)
                if not keywords.keys() <= names:
                    reject_unknown_keywords(keywords, [name for name in parameters if name in names])
                if inherited:
                    keywords = {name: value for name, value in keywords.items() if value is not INHERITED}
                if not isinstance(progress := keywords.get("progress"), bool):
                    return function(*arguments, **keywords)
                if not progress or Running.from_keywords(keywords).quiet:
                    return function(*arguments, **keywords | {"progress": None})
                with show_progress_bars() as callback:
                    return function(*arguments, **keywords | {"progress": callback})
            except StreamidxError as error:
                error.user_texts += find_user_texts([*arguments, *keywords.values()])
                raise

        vars(call)["option_groups"] = {group: group is inherited for group in all_groups}
        vars(call)["__signature__"] = signature.replace(
            parameters=list(parameters.values()), return_annotation=_format_annotation(signature.return_annotation)
        )
        call.__doc__ = f"{inspect.getdoc(function)}\n\n{_format_parameters(parameters, descriptions)}"
        return cast(Function, call)

    return decorate


def iter_option_parameters(group: type[Options], is_inherited: bool = False) -> Iterator[Parameter]:
    """Yield a keyword-only parameter for each option. Every option takes None, which means its default."""
    for field in dataclasses.fields(group):
        if choices := get_choices(field):
            annotation = f"Literal{choices}"
        else:
            annotation = _ACCEPTED_TYPES.get(field.metadata["parse"]) or _format_annotation(field.type)
        annotation = _Verbatim(f"{annotation.removesuffix(' | None')} | None")
        default = field.metadata["metavar"] if field.metadata["parse"] is parse_memory_size else field.default
        yield Parameter(
            field.name, Parameter.KEYWORD_ONLY, default=INHERITED if is_inherited else default, annotation=annotation
        )
    if group is Running:
        annotation = _Verbatim("bool | ProgressCallback | None")
        yield Parameter("progress", Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _format_annotation(annotation: Any) -> Any:
    if annotation is Parameter.empty:
        return annotation
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    for module in ("collections.abc.", "streamidx.index.", "streamidx.search.hits.", "typing."):
        text = text.replace(module, "")
    return _Verbatim(text)


def _describe_field(field: dataclasses.Field[Any]) -> str:
    """A switch's help describes its flag, which sets the opposite of the default."""
    condition = f"if {not field.default}, " if isinstance(field.default, bool) else ""
    return condition + translate_flags(field.metadata["help"])


def _format_parameters(parameters: Mapping[str, Parameter], descriptions: Mapping[str, str]) -> str:
    """Return a numpydoc section."""
    lines = ["Parameters", "----------"]
    for name, parameter in parameters.items():
        if name != "self":
            default = "" if parameter.default is Parameter.empty else f", default {parameter.default!r}"
            lines.append(f"{name} : {parameter.annotation}{default}")
            if text := descriptions.get(name):
                lines.append(_format_description(text))
    return "\n".join(lines)


@functools.cache
def _format_description(text: str) -> str:
    sentence = f"    {text[0].upper()}{text[1:]}."
    is_long = len(sentence) > _DOCSTRING_WIDTH
    return textwrap.fill(sentence, _DOCSTRING_WIDTH, subsequent_indent="    ") if is_long else sentence
