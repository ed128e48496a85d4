"""The fields to extract, from `NAME[:TYPE][=QUESTION]`, a JSON Schema or a pydantic model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from autov_cli.errors import InputError

type Kind = Literal["text", "number", "date", "yes-no", "choice"]

MAX_FIELDS = 50
OWN_COLUMNS = ("image", "check", "error")  # the table has these besides the fields

_TYPED: tuple[Kind, ...] = ("text", "number", "date", "yes-no")
_WORD_BREAK = re.compile(r"[\s_-]+|(?<=[a-z\d])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z\d])")
_AFTER_ACRONYM = re.compile(r"(?<=[A-Z])(?=[A-Z][a-z]{2})")
_OPENINGS = {"is": "Is this", "was": "Was this", "has": "Does this have"}


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    question: str
    choices: tuple[str, ...] = ()
    integer: bool = False

    @property
    def label(self) -> str | None:
        """The words to look for in the print, unless the field has a question of its own."""
        is_plain = self.question == _question(self.name, "text", ())
        return _words(self.name) if is_plain else None


@runtime_checkable
class Model(Protocol):
    """A pydantic model class."""

    def model_json_schema(self) -> dict[str, Any]: ...


def parse_fields(given: Iterable[str | Field] | Mapping[str, Any] | Model) -> tuple[Field, ...]:
    if isinstance(given, Model):
        given = given.model_json_schema()
    if isinstance(given, Mapping):
        fields = tuple(_properties(given))
    else:
        specs = [given] if isinstance(given, str) else given
        fields = tuple(each if isinstance(each, Field) else _typed(each) for each in specs)
    if not fields:
        raise InputError("There are no fields to extract; name one, such as total:number.")
    if len(fields) > MAX_FIELDS:
        raise InputError(f"There are {len(fields)} fields; extract at most {MAX_FIELDS} at once.")
    if (name := _repeated(field.name for field in fields)) is not None:
        raise InputError(f"Two fields are called {name!r}; rename one.")
    return fields


def read_schema(path: Path | str) -> tuple[Field, ...]:
    """The fields of a JSON Schema file."""
    from autov_cli.data.records import _JSON, _encoding

    try:
        data = Path(path).read_bytes()
        text = data.decode(_encoding(data)).removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}); check the path.") from error
    except InputError, UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save the schema as JSON, in UTF-8.") from None
    try:
        schema = _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); fix it.") from None
    try:
        return parse_fields(schema if isinstance(schema, dict) else {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_choices(given: str | Iterable[str]) -> tuple[str, ...]:
    """A text is split at commas, or at | if it has one, so that a choice can hold a comma."""
    parts = given.split("|" if "|" in given else ",") if isinstance(given, str) else given
    return _choices(parts, repr(given))


def _choices(given: Iterable[str], source: str) -> tuple[str, ...]:
    choices = tuple(filter(None, map(str.strip, given)))
    if len(choices) < 2:
        raise InputError(f"{source} has fewer than two choices; give two or more.")
    if (choice := _repeated(choices)) is not None:
        raise InputError(f"{source} has the choice {choice!r} twice; give it once.")
    return choices


def _repeated(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name.casefold() in seen:
            return name
        seen.add(name.casefold())
    return None


def _typed(spec: object) -> Field:
    if not isinstance(spec, str):
        raise InputError(f"{spec!r} is not a field; write text such as 'total:number'.")
    head, _, question = spec.partition("=")
    name, _, written = (part.strip() for part in head.partition(":"))
    if "|" in written:
        return _field(name, "choice", question, written.split("|"))
    for kind in _TYPED:
        if kind == (written.lower() or "text"):
            return _field(name, kind, question)
    raise InputError(
        f"Field {name!r} has the unknown type {written!r}; use {', '.join(_TYPED)} or choices "
        "such as cash|card, and put = before a question."
    )


def _field(
    name: str, kind: Kind, question: str, choices: Iterable[str] = (), integer: bool = False
) -> Field:
    if not name.isprintable() or not name.strip(" _-"):
        raise InputError(f"{name!r} cannot name a field; use a word, as in total:number.")
    if name.strip().casefold() in OWN_COLUMNS:
        raise InputError(f"The table has its own column {name!r}; give the field another name.")
    choices = _choices(choices, f"Field {name!r}") if kind == "choice" else ()
    return Field(name, kind, question.strip() or _question(name, kind, choices), choices, integer)


def _words(name: str) -> str:
    parts = _WORD_BREAK.sub(" ", _AFTER_ACRONYM.sub(" ", name)).split()
    return " ".join(part.lower() if part.istitle() else part for part in parts)


def _question(name: str, kind: Kind, choices: tuple[str, ...]) -> str:
    words = _words(name)
    if kind == "choice":
        return f"What is the {words}: {', '.join(choices[:-1])} or {choices[-1]}?"
    if kind != "yes-no":
        return f"What is the {words}?"
    verb, _, rest = words.partition(" ")
    if rest and verb in _OPENINGS:
        return f"{_OPENINGS[verb]} {rest}?"
    return f'Does "{words}" apply to this image?'


def _properties(schema: Mapping[str, Any]) -> Iterator[Field]:
    if not isinstance(properties := schema.get("properties"), Mapping):
        raise InputError(
            'The schema has no properties; write {"properties": {"total": {"type": "number"}}}.'
        )
    for name, node in properties.items():
        try:
            forms = list(_forms(node, schema))
        except LookupError, TypeError, AttributeError, RecursionError:
            raise InputError(
                f'Field {name!r} has a schema that cannot be read; write {{"type": "string"}} or '
                "the like, and keep any $ref within the schema."
            ) from None
        yield _property(str(name), forms)


def _forms(node: Mapping[str, Any], root: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """What a property may be, with references followed and null left out."""
    if "$ref" in node:
        target = root
        for key in node["$ref"].removeprefix("#/").split("/"):
            target = target[key]
        key, options = "$ref", [target]
    elif key := next((key for key in ("anyOf", "oneOf", "allOf") if key in node), ""):
        options = node[key]
    elif isinstance(node.get("type"), list):
        key, options = "type", [{"type": each} for each in node["type"]]
    else:
        if node.get("type") != "null":
            listed = [node["const"]] if "const" in node else node.get("enum", ())
            yield {**node, "enum": [each for each in listed if each is not None]}
        return
    outer = {name: value for name, value in node.items() if name != key}
    for option in options:
        yield from _forms({**option, **outer}, root)


def _property(name: str, forms: list[dict[str, Any]]) -> Field:
    types = {str(form.get("type", "string")) for form in forms}
    if types & {"object", "array"} or any(form.keys() & {"properties", "items"} for form in forms):
        raise InputError(
            f"Field {name!r} is a list or an object, and the schema must be flat; "
            "give each value a field of its own."
        )
    described = str(forms[0].get("description", "")).strip() if forms else ""
    question = described if described.endswith(("?", "\N{FULLWIDTH QUESTION MARK}")) else ""
    if types == {"boolean"}:
        return _field(name, "yes-no", question)
    if forms and all(form["enum"] for form in forms):
        listed = [each for form in forms for each in form["enum"]]
        integer = all(type(each) is int for each in listed)
        return _field(name, "choice", question, dict.fromkeys(map(str, listed)), integer)
    if types == {"string"}:
        dated = all(form.get("format") == "date" for form in forms)
        return _field(name, "date" if dated else "text", question)
    if types and types <= {"integer", "number", "string"}:  # pydantic's Decimal may be a string
        return _field(name, "number", question, integer="number" not in types)
    raise InputError(
        f"Field {name!r} has the type {' or '.join(sorted(types)) or 'null'}; "
        "use one of string, number, integer and boolean."
    )
