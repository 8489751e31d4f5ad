"""What an operator can set, whichever way the service is started."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, SettingsConfigDict

from demur.errors import DemurError
from demur.schema import RuntimeName
from demur.system.hardware import usable_cores, usable_memory
from demur.system.spelling import option
from demur.system.text import read_lines

FINISH_SECONDS = 25
"""How long requests under way may take, once the port has closed."""
CLOSING_SECONDS = 0.3
"""How long connections that were being made when the port closed get to reach a worker."""

LogFormat = Literal["text", "json"]

_PREFIX = "DEMUR_"
_MOST_AUTOMATIC_WORKERS = 8
_WORKER_MIB = 768
"""What a worker needs beside `memory_mib`."""
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://([\w.-]+|\[[\da-f:.]+\])(:\d+)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PATH_PREFIX = re.compile(r"(/[\w~-][\w.~-]*)*", re.ASCII)


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _split_at_commas(value: object) -> object:
    if not isinstance(value, str):
        return value
    return [key.strip() for key in value.split(",") if key.strip()]


def _origins(value: object) -> object:
    """Return origins as a browser spells them. They come as a list, or with commas between."""
    listed = [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple | set | frozenset):
        return value
    texts = [text.strip() for item in listed for text in str(item).split(",")]
    return [_origin(text) for text in texts if text]


def _origin(text: str) -> str:
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError("An origin is a scheme and a host, as in https://app.example.com, or *")
    scheme, _, _ = origin.partition(":")
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _path_prefix(text: str) -> str:
    prefix = text.removesuffix("/")
    if not _PATH_PREFIX.fullmatch(prefix):
        raise ValueError("It is a path that begins with a slash, as in /vision/demur")
    return prefix


_Origins = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_origins)]
_PathPrefix = Annotated[str, AfterValidator(_path_prefix)]
_PathText = Annotated[str | None, BeforeValidator(_path_as_text)]
_KeyList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_at_commas)]


class Settings(BaseSettings):
    """The service's options. Entry points get them from `read_settings`."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX,
        env_ignore_empty=True,
        frozen=True,
        allow_inf_nan=False,
        # A traceback would otherwise show the keys.
        hide_input_in_errors=True,
    )

    path: _PathText = Field(
        default=None, description="a bundle or a folder of bundles, in place of the built-in digits"
    )
    default_model: str | None = Field(
        default=None, description="the model for /v1/predict, if several are served from the start"
    )
    host: str = Field(default="127.0.0.1", description="the address to listen on")
    port: int = Field(default=8000, ge=0, le=65535, description="the port; 0 picks a free one")
    root_path: _PathPrefix = Field(
        default="", description="the path prefix under which a proxy shows the service"
    )
    cors_origin: _Origins = Field(
        default=(), description="an origin whose pages may call the service, or *; it may repeat"
    )
    workers: int = Field(
        default=0,
        ge=0,
        description="worker processes; 0 is one for each usable core, within reason",
    )
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N")
    runtime: RuntimeName = Field(
        default="onnxruntime", description="onnxruntime, or openvino for CPUs with bfloat16"
    )
    memory_mib: int = Field(
        default=1280, ge=16, description="each worker's memory for uploads, decoding and answers"
    )
    queue_seconds: float = Field(
        default=3.0,
        ge=0,
        description="how much work may wait for a network before requests get 503",
    )
    body_seconds: float = Field(
        default=120.0, ge=1, description="how long a client may take to send a body"
    )
    hang_seconds: int = Field(
        default=30, ge=3, description="how long a worker may be silent before it is replaced"
    )
    drain_seconds: float = Field(
        default=2.0, ge=0, description="how long to go on answering after SIGTERM"
    )
    reload_seconds: float = Field(
        default=2.0, ge=0.01, description="how often to look for new versions on disk"
    )
    log_format: LogFormat = Field(
        default="text", description="text, or json, which also logs each request"
    )
    review_dir: _PathText = Field(
        default=None, description="keep flagged images, and some accepted ones, in this folder"
    )
    review_share: float = Field(
        default=0.01, ge=0, le=1, description="the share of accepted images to keep"
    )
    review_mib: int = Field(
        default=1024, ge=1, description="the most that the review folder may hold"
    )
    api_keys_file: _PathText = Field(
        default=None, description="require an API key, and accept those in this file, one a line"
    )
    api_keys: _KeyList = Field(
        default=(), repr=False, description="API keys to accept, with commas between them"
    )


def option_name(field: str) -> str:
    """Return the flag of `demur serve` that sets a field."""
    return "--" + field.replace("_", "-")


def variable_name(field: str) -> str:
    """Return the environment variable that sets a field."""
    return _PREFIX + field.upper()


def environment_values() -> dict[str, Any]:
    """Return what the environment variables say, by field and not yet validated."""
    return EnvSettingsSource(Settings)()


def read_settings(options: Mapping[str, Any]) -> Settings:
    """Return the settings, with every API key gathered and the number of workers settled.

    An option that is not None overrides its variable, except that keys add up.

    Raises:
        DemurError: An option is unknown or out of bounds, or a source of keys is unusable.
    """
    given = {name: value for name, value in options.items() if value is not None}
    unknown = given.keys() - Settings.model_fields.keys()
    if unknown:
        raise DemurError(f"There is no option {min(unknown)!r}.")
    given_keys = given.pop("api_keys", None)
    try:
        settings = Settings(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise DemurError(_explain(fault, given)) from error
    settled = {
        "api_keys": _gather_keys(settings, given_keys),
        "workers": settings.workers or _automatic_worker_count(settings),
    }
    return settings.model_copy(update=settled)


def _explain(fault: ErrorDetails, given: Mapping[str, Any]) -> str:
    field = str(fault["loc"][0])
    name = option(field) if field in given else variable_name(field)
    if fault["type"] == "greater_than_equal":
        return f"{name} must be at least {fault['ctx']['ge']:g}, not {fault['input']}."
    if fault["type"] == "less_than_equal":
        return f"{name} must be at most {fault['ctx']['le']:g}, not {fault['input']}."
    reason = fault["msg"].removeprefix("Value error, ")
    return f"{name} cannot be {fault['input']!r}. {reason}."


def _gather_keys(settings: Settings, given_keys: Any) -> tuple[str, ...]:
    """Return the keys of the variable, the keyword and the file together."""
    keys = _checked_keys(settings.api_keys, variable_name("api_keys"))
    if given_keys is not None:
        keys += _checked_keys(given_keys, "api_keys")
    if settings.api_keys_file:
        stored = read_lines(Path(settings.api_keys_file))
        if not stored:
            raise DemurError(f"{settings.api_keys_file} holds no API keys: write one on each line.")
        keys += _checked_keys(stored, settings.api_keys_file)
    if keys:
        return keys

    # An empty source is most likely a secret that failed to arrive, not a wish for an open service.
    variables = [variable_name("api_keys"), variable_name("api_keys_file")]
    empty_sources = [variable for variable in variables if variable in os.environ]
    if given_keys is not None:
        empty_sources.append("api_keys")
    if settings.api_keys_file is not None:
        empty_sources.append(option("api_keys_file"))
    if empty_sources:
        raise DemurError(
            f"{empty_sources[0]} is set but holds no API keys: fill it in, or leave it unset to "
            "serve without keys."
        )
    return ()


def _checked_keys(keys: object, source: str) -> tuple[str, ...]:
    # Text is refused so that nobody puts keys on Ray's command line, where others can read them.
    if not isinstance(keys, list | tuple | set | frozenset):
        raise DemurError(f"{source} must be a list of keys. Or set {variable_name('api_keys')}.")
    if not all(map(_is_key, keys)):
        raise DemurError(
            f"{source} holds an unusable API key: a key is ASCII text without spaces, and is more "
            "than commas."
        )
    return tuple(keys)


def _is_key(key: object) -> bool:
    if not isinstance(key, str) or not key.strip(","):
        return False
    return all("!" <= letter <= "~" for letter in key)


def _automatic_worker_count(settings: Settings) -> int:
    may_use_gpu = settings.device != "cpu" and settings.runtime == "onnxruntime"
    if may_use_gpu and _NVIDIA_DRIVER.exists():
        return 1  # Each would keep its own copy of everything on the GPU.
    worker_bytes = (_WORKER_MIB + settings.memory_mib) * 2**20
    fitting_in_memory = usable_memory() // worker_bytes
    return max(1, min(usable_cores(), fitting_in_memory, _MOST_AUTOMATIC_WORKERS))
