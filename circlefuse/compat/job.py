"""What was asked for, from `circle2circle`'s arguments or from an `onecc` configuration."""

import configparser
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from circlefuse.compat.switches import O1, SWITCHES
from circlefuse.errors import ModelError, UsageError, about
from circlefuse.formats.files import read_text

_SHORT = {"-p": "--generate_profile_data", "-V": "--verbose", "-i": "--input_path", "-o": "--output_path"}
_PATHS = ("input_path", "output_path")


@dataclass
class Job:
    paths: dict[str, str] = field(default_factory=dict)
    named: dict[str, str] = field(default_factory=dict)
    """The switches that were given by name, with their values if they take any."""
    includes_o1: bool = False
    other_steps: list[str] = field(default_factory=list)
    """The other tools that the configuration would have `onecc` run."""

    @property
    def source(self) -> Path:
        return Path(self.paths["input_path"])

    @property
    def output(self) -> Path:
        return Path(self.paths["output_path"])

    @property
    def switches(self) -> list[str]:
        return list(dict.fromkeys([*self.named, *(O1 if self.includes_o1 else ())]))


def parse_job(arguments: Sequence[str], configuration: Path | None = None) -> Job:
    """The arguments add to the configuration, and their paths come before its own."""
    job = Job()
    if configuration is not None:
        with about(configuration):
            _configure(job, _sections(configuration))
    words, positional = iter(arguments), []
    for word in words:
        if word in ("-O1", "--O1"):
            job.includes_o1 = True
        elif word.startswith("-"):
            name, equals, value = _SHORT.get(word, word).lstrip("-").partition("=")
            if name in _PATHS or SWITCHES[_known(name)].takes_value:
                value = value if equals else next(words, "")
                if not value:
                    raise UsageError(f"--{name} needs a value")
            _set(job, name, value if value or equals else "true")
        else:
            positional.append(word)
    if len(positional) not in (0, 2):
        raise UsageError(f"give two paths, the model and the output; got {len(positional)}: {' '.join(positional)}")
    job.paths.update(zip(_PATHS, positional, strict=False))
    if missing := [name for name in _PATHS if not job.paths.get(name)]:
        raise UsageError(f"there is no {missing[0]}; give IN and OUT, or a configuration with -C")
    return job


def _known(name: str) -> str:
    if name not in SWITCHES:
        nearest = get_close_matches(name.lower(), SWITCHES, 1)
        raise UsageError(f"circle2circle has no switch {name!r}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
    return name


def _set(job: Job, name: str, value: str) -> None:
    if name in _PATHS:
        job.paths[name] = value
    elif name in SWITCHES and SWITCHES[name].takes_value:
        job.named.update({name: value} if value else {})
    elif _is_true(name, value):
        job.named[_known(name)] = ""
    else:
        job.named.pop(name, None)


def _is_true(name: str, value: str) -> bool:
    state = configparser.ConfigParser.BOOLEAN_STATES.get(value.lower() or "false")
    if state is None:
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return state


def _configure(job: Job, sections: Mapping[str, Mapping[str, str]]) -> None:
    if "one-optimize" not in sections:
        raise UsageError("there is no section [one-optimize]")
    for name, value in sections["one-optimize"].items():
        _set(job, name, value)
    for name, value in {**sections.get("one-build", {}), **sections.get("onecc", {})}.items():
        if name == "include" or (name == "o1" and _is_true("O1", value)):
            included = value.replace(",", " ").upper().split() if name == "include" else ["O1"]
            if others := [level for level in included if level != "O1"]:
                raise UsageError(f"only O1 can be included, not {others[0]!r}; copy its switches to [one-optimize]")
            job.includes_o1 |= bool(included)
        elif name.startswith("one-") and _is_true(name, value) != (name == "one-optimize"):
            if name == "one-optimize":
                raise UsageError("one-optimize is set to False, so there is nothing to run")
            job.other_steps.append(name)


def _sections(path: Path) -> dict[str, dict[str, str]]:
    """Names are read in any letter case. Indentation means nothing, since no value spans lines."""
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"))
    lines = [line.strip() for line in _text(path).splitlines()]
    try:
        parser.read_file(line.lower() if line.startswith("[") else line for line in lines)
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        raise UsageError(f"line {error.lineno} repeats {getattr(error, 'option', error.section)}") from None
    except configparser.MissingSectionHeaderError as error:
        raise UsageError(f"line {error.lineno} comes before any [section]") from None
    except configparser.ParsingError as error:
        raise UsageError(f"line {error.errors[0][0]} is not name=value") from None
    return {name.strip(): {k: _unquoted(v) for k, v in parser[name].items()} for name in parser.sections()}


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "\"'" else value


def _text(path: Path) -> str:
    try:
        text = read_text(path, "surrogateescape")  # so that a path in another encoding reaches the file system as it is
    except (ModelError, UnicodeError) as error:
        raise UsageError(str(error)) from None
    if "\0" in text:
        raise UsageError("it is not text in UTF-8 or UTF-16")
    return text
