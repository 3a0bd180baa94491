"""What the three programs' command lines share.

Every option can also be set as APUFLEET_<OPTION> or in a TOML file given by --config. A flag beats
a variable, which beats the file. One file serves all of a program's commands.
"""

import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from apufleet import __version__
from apufleet.errors import ApufleetError, InvalidInput, quoted, unknown, without_urls
from apufleet.moments import parse_end, parse_since
from apufleet.names import parse_address
from apufleet.quantities import parse_duration
from apufleet.toml_files import as_pairs, as_text, read_toml

_CONFIG = "apufleet.config"
_SHORT_FORMAT = "short_format"
_TYPED = click.core.ParameterSource.COMMANDLINE


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """An option type made from a function that reads text or raises InvalidInput."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InvalidInput as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        try:
            return shlex.split(rv)
        except ValueError as error:
            self.fail(f"{quoted(rv)}: {str(error).lower()}")


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InvalidInput(f"{quoted(text)} is not of the form KEY=VALUE")
    return key.strip(), value.strip()


def as_mapping(pairs: Sequence[tuple[str, str]], option: str) -> dict[str, str]:
    """The values of a repeated K=V option. One key with two values is refused."""
    mapping: dict[str, str] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) != value:
            raise InvalidInput(
                f"{option} gives {key} twice: {quoted(mapping[key])} and {quoted(value)}"
            )
    return mapping


DURATION = Parsed("DURATION", parse_duration)
SINCE = Parsed("AGE|DATE", parse_since)
END = Parsed("DURATION|DATE", parse_end)
PAIR = Parsed("K=V", parse_pair)


def address_type(default_port: int, metavar: str = "HOST:PORT") -> Parsed:
    return Parsed(metavar, lambda text: parse_address(text, default_port))


class UserPath(click.Path):
    """A path that may start with ~. In a config file, it is relative to that file."""

    def __init__(self, **kinds: Any) -> None:
        super().__init__(path_type=Path, **kinds)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(os.path.expanduser(value), param, ctx)


class ProgramPath(UserPath):
    """As UserPath, except that a bare name such as python3 is left to be found on PATH."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        # Path would shorten ./python to a bare name.
        return path.absolute() if "/" in str(value) else path


def anchored(text: str, config: Path) -> str:
    """A path from a config file, as seen from any directory."""
    return str(config.absolute().parent / os.path.expanduser(text))


def config_file() -> tuple[Path, dict[str, Any]] | None:
    """The running command's config file and its contents, for tables that are not options."""
    config: tuple[Path, dict[str, Any]] | None = click.get_current_context().meta.get(_CONFIG)
    return config


def prevailing(*names: str) -> list[str]:
    """Of options that exclude each other, those that are set in the way that counts most."""
    ctx = click.get_current_context()
    for source in ("COMMANDLINE", "ENVIRONMENT", "DEFAULT_MAP"):
        wanted = click.core.ParameterSource[source]
        if found := [n for n in names if ctx.params[n] and ctx.get_parameter_source(n) is wanted]:
            return found
    return []


class Command(click.Command):
    """Adds --config, the variables, and the short flags that mean the same in every command."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_short_flags()
        self.params.append(
            click.Option(
                ["--config"],
                type=UserPath(dir_okay=False),
                is_eager=True,
                expose_value=False,
                callback=self._load_config,
                help="A TOML file that sets any of these options.",
            )
        )
        for key, option in _options(self).items():
            option.envvar = f"APUFLEET_{key.upper()}"

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        texts = [(f"argument {quoted(without_urls(argument))}", argument) for argument in args]
        texts += [(name, text) for name, text in os.environ.items() if name.startswith("APUFLEET_")]
        for name, text in texts:
            if any("\ud800" <= character <= "\udfff" for character in text):
                raise InvalidInput(f"{name} is not valid UTF-8")
        rest = super().parse_args(ctx, args)
        if form := ctx.params.pop(_SHORT_FORMAT, None):
            if form != "json" and ctx.get_parameter_source("as_json") is _TYPED:
                raise InvalidInput(f"--json and -o {form} conflict; give one of them")
            ctx.params["as_json"] = form == "json"
        return rest

    def _add_short_flags(self) -> None:
        """-l is --label. -o chooses the format, unless the command has an -o of its own."""
        flags = _flags(self)
        if "--label" in flags:
            flags["--label"].opts.append("-l")
        if "-o" in flags:
            return
        if "--format" in flags:
            flags["--format"].opts.append("-o")
        elif "--json" in flags:
            forms = click.Choice(["table", "json"], case_sensitive=False)
            option = click.Option(["-o", _SHORT_FORMAT], type=forms, help="-o json is --json.")
            self.params.insert(self.params.index(flags["--json"]) + 1, option)

    def _load_config(self, ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
        if path is None or ctx.resilient_parsing:
            return
        table = read_toml(path)
        ctx.meta[_CONFIG] = (path, table)
        program = ctx.find_root().command
        tables = program.tables if isinstance(program, Program) else ()
        others = program.passes_over if isinstance(program, Program) else ()
        known = {key for command in _commands(program) for key in _options(command)} - {"config"}
        options = _options(self)
        defaults: dict[str, Any] = {}
        for written, value in table.items():
            key = written.replace("-", "_")
            if key in tables or key in others:
                continue
            if f"{key}s" in tables and isinstance(value, dict):
                raise InvalidInput(f"{path}: {written}: did you mean [{key}s.NAME]?")
            if key not in known and key.removesuffix("s") in known:
                key = key.removesuffix("s")
            if key not in known:
                raise InvalidInput(f"{path}: {unknown('key', written, [*known, *tables])}")
            if (option := options.get(key)) and option.name:
                if option.name in defaults:
                    raise InvalidInput(f"{path}: {written}: sets {key} a second time")
                try:
                    defaults[option.name] = _as_typed(value, option, path)
                    option.type_cast_value(ctx, defaults[option.name])
                except (InvalidInput, click.BadParameter) as error:
                    raise InvalidInput(f"{path}: {written}: {error}") from None
        ctx.default_map = defaults


class Group(click.Group):
    """`default` names the command that runs if none is given."""

    command_class = Command

    def __init__(self, *args: Any, default: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._default = default

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let a command's options come before its name too, as in `apufleet --insecure hosts`."""
        # Looking at the options of every command would import them all.
        commands = _commands(self) if args and args[0].startswith("-") else ()
        options = {flag: each for command in commands for flag, each in _flags(command).items()}
        at = 0
        while at < len(args):
            # A value may be attached, as in --limit=5 and -ojson.
            flag = args[at].partition("=")[0] if args[at].startswith("--") else args[at][:2]
            if flag not in options:
                break
            at += 1 if options[flag].is_flag or flag != args[at] else 2
        # As in `findings --host a --help`, where no command's name follows.
        unnamed = at >= len(args) or bool(at and self._default and args[at].startswith("-"))
        if at and not unnamed:
            args = [args[at], *args[:at], *args[at + 1 :]]
        elif unnamed and self._default and not ctx.resilient_parsing:
            args = [self._default, *args]
        return super().parse_args(ctx, args)


class Program(Group):
    """A program's root command.

    `tables` are the keys of its config that are not options, and `passes_over` those that another
    program reads from the same file.
    """

    def __init__(
        self, *args: Any, tables: Sequence[str] = (), passes_over: Sequence[str] = (), **kwargs: Any
    ) -> None:
        kwargs["context_settings"] = {
            "help_option_names": ["-h", "--help"],
            "max_content_width": 100,
        }
        super().__init__(*args, **kwargs)
        self.tables, self.passes_over = tuple(tables), tuple(passes_over)
        click.version_option(__version__, prog_name=self.name, message="%(prog)s %(version)s")(self)

    def invoke(self, ctx: click.Context) -> Any:
        # Left to click, an interrupt or a closed pipe would exit with 1, which means "fail".
        try:
            return super().invoke(ctx)
        except ApufleetError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except click.UsageError as error:
            # Such as a second URL after one --notify.
            if "://" in error.message and not isinstance(error, click.BadParameter):
                raise click.UsageError(without_urls(error.message), error.ctx) from None
            raise
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)


def _commands(command: click.Command) -> Iterator[click.Command]:
    if isinstance(command, click.Group):
        for child in command.commands.values():
            yield from _commands(child)
    else:
        yield command


def _flags(command: click.Command) -> dict[str, click.Option]:
    options = (each for each in command.params if isinstance(each, click.Option))
    return {flag: option for option in options for flag in option.opts}


def _options(command: click.Command) -> dict[str, click.Option]:
    """By config key: --state-dir is state_dir. An option with only a short flag has none."""
    return {
        max(option.opts, key=len).lstrip("-").replace("-", "_"): option
        for flag, option in _flags(command).items()
        if flag.startswith("--")
    }


def _as_typed(value: object, option: click.Option, config: Path) -> str | list[str]:
    """A TOML value as it would be typed on the command line."""
    if option.multiple:
        if isinstance(value, dict):
            return as_pairs(value)
        items = value if isinstance(value, list) else [value]
        return [
            ",".join(as_pairs(item)) if isinstance(item, dict) else as_text(item) for item in items
        ]
    if isinstance(value, bool) and not option.is_flag:
        raise InvalidInput("expected a value, not true or false")
    if isinstance(value, list) and not isinstance(option.type, Parsed):
        raise InvalidInput("expected one value, not a list")
    text = as_text(value)
    bare_program = isinstance(option.type, ProgramPath) and "/" not in text
    if isinstance(option.type, UserPath) and not bare_program:
        return anchored(text, config)
    return text
