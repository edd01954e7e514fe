"""Locates a model's files, in a directory or on the Hugging Face Hub, and reads its settings. No code is fetched."""

import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from streamidx.errors import InputError, OptionError
from streamidx.storage.manifest import ModelRef

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The default model, quantized to int8: 1.5 times as fast. This repository lacks the sentence-transformers settings.
_DEFAULT_REPOSITORY, _DEFAULT_WEIGHTS, _DEFAULT_MAX_TOKENS = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", 256
# Queries are few, so they get the original weights, which halves the rounding error of a score.
_DEFAULT_QUERY_WEIGHTS = "onnx/model.onnx"
# In order of preference. Pickled weights are never read, since loading them runs code.
_WEIGHT_FILES = ("onnx/model.onnx", "model.onnx", "onnx/model_quantized.onnx", "model.safetensors")
# The ONNX graph that a static model may also have takes other inputs than a transformer's.
_STATIC_WEIGHT_FILES = ("model.safetensors",)
_EXTERNAL_DATA_SUFFIX = "[._]data*"
_SETTINGS_FILES = ["config*.json", "tokenizer*.json", "modules.json", "sentence_bert_config.json", "*Pooling/*.json"]
# The limit of BERT, and the default of model2vec.
_USUAL_MAX_TOKENS = 512
_SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize", "StaticEmbedding"}
_POOLING_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
# Query and document prefixes that these families state only in their model cards.
_UNDECLARED_PROMPTS = {
    r"\be5-(small|base|large)\b(?!-instruct)": {"query": "query: ", "document": "passage: "},
    r"\bbge-(small|base|large)-en\b": {"query": "Represent this sentence for searching relevant passages: "},
}
OBJECT_ADVICE = "From Python, pass an object with encode(texts), such as a SentenceTransformer, as model=."


class ModelFiles(NamedTuple):
    name: str  # a hub name, or an absolute path
    revision: str | None  # the commit, for a hub model
    directory: Path
    weights: str  # relative to `directory`

    @property
    def query_weights(self) -> str:
        return _DEFAULT_QUERY_WEIGHTS if self.name == DEFAULT_MODEL else self.weights

    def list_weight_paths(self) -> list[Path]:
        """Return `weights`, and then the files of external data that a large ONNX graph refers to."""
        return [self.directory / self.weights, *sorted(self.directory.glob(self.weights + _EXTERNAL_DATA_SUFFIX))]

    def read_stat_signature(self) -> tuple[tuple[Path, int, int], ...]:
        """Return a value that changes whenever one of the files does."""
        settings_paths = sorted(path for pattern in _SETTINGS_FILES for path in self.directory.glob(pattern))
        statuses = {path: path.stat() for path in settings_paths + self.list_weight_paths()}
        return tuple((path, status.st_size, status.st_ctime_ns) for path, status in statuses.items())


class ModelSettings(NamedTuple):
    is_static: bool
    max_tokens: int
    pooling: str
    normalizes: bool
    lowercases: bool
    query_prefix: str
    document_prefix: str


class _HiddenProgressBar(tqdm):
    """The hub client otherwise draws one on every call, also for cached files and with --quiet."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise OptionError(f"Embeddings need {name}. Install it with: pip install 'streamidx[embeddings]'") from None


def locate_model(name: str) -> ModelFiles:
    """An existing directory takes precedence over a hub name."""
    if (path := Path(name).expanduser()).is_dir():
        path = path.resolve()
        return ModelFiles(str(path), None, path, _select_weights(name, path, lambda file: (path / file).is_file()))
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise OptionError(f"The model {name!r} is neither a directory nor a hub name. Pass its location as --model.")
    name = name if "/" in name else f"sentence-transformers/{name}"
    if name in (DEFAULT_MODEL, _DEFAULT_REPOSITORY):
        return _download_model(DEFAULT_MODEL, None, _DEFAULT_WEIGHTS)
    return _download_model(name, None, None)


def locate_recorded_model(model: ModelRef) -> ModelFiles:
    """Return the revision that an index records. If it is cached, no request is made."""
    if model.revision is None or model.weights is None:
        return locate_model(model.name)
    find_cached = import_extra("huggingface_hub").try_to_load_from_cache
    repository = _get_repository(model.name)
    if isinstance(tokenizer := find_cached(repository, "tokenizer.json", revision=model.revision), str):
        files = ModelFiles(model.name, model.revision, Path(tokenizer).parent, model.weights)
        if all((files.directory / file).is_file() for file in (files.weights, files.query_weights)):
            return files
    return _download_model(model.name, model.revision, model.weights)


def _get_repository(name: str) -> str:
    return _DEFAULT_REPOSITORY if name == DEFAULT_MODEL else name


def _download_model(name: str, revision: str | None, weights: str | None) -> ModelFiles:
    """Without a connection, the hub client returns what it has cached."""
    directory = _download_files(name, revision, _SETTINGS_FILES)

    def download_weights(file: str) -> bool:
        return (_download_files(name, directory.name, [file, file + _EXTERNAL_DATA_SUFFIX]) / file).is_file()

    files = ModelFiles(name, directory.name, directory, _select_weights(name, directory, download_weights, weights))
    if files.query_weights != files.weights:
        _select_weights(name, directory, download_weights, files.query_weights)
    return files


def _download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    download, repository = import_extra("huggingface_hub").snapshot_download, _get_repository(name)
    try:
        return Path(download(repository, revision=revision, allow_patterns=patterns, tqdm_class=_HiddenProgressBar))
    except Exception as error:  # The client's transport errors share no base class with its own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot download the model {name}: {cause}. Check the name, or pass a directory.") from error


def _select_weights(name: str, directory: Path, has_file: Callable[[str], bool], required: str | None = None) -> str:
    candidates = (required,) if required else _STATIC_WEIGHT_FILES if _is_static(directory) else _WEIGHT_FILES
    if (weights := next(filter(has_file, candidates), None)) is None:
        raise InputError(f"The model {name} has none of {', '.join(candidates)}. {OBJECT_ADVICE}")
    return weights


def read_config(directory: Path, name: str) -> Any:
    """An absent file has no settings."""
    path = directory / name
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read_modules(directory: Path) -> dict[str, str]:
    """Map the class name of each sentence-transformers module to its subdirectory."""
    return {module["type"].rpartition(".")[2]: module["path"] for module in read_config(directory, "modules.json")}


def _is_static(directory: Path) -> bool:
    is_model2vec = read_config(directory, "config.json").get("model_type") == "model2vec"
    return is_model2vec or "StaticEmbedding" in _read_modules(directory)


def read_settings(files: ModelFiles) -> ModelSettings:
    """Interpret the configuration files as sentence-transformers and model2vec do."""
    config, transformer = (
        read_config(files.directory, "config.json"),
        read_config(files.directory, "sentence_bert_config.json"),
    )
    general = read_config(files.directory, "config_sentence_transformers.json")
    modules, is_static = _read_modules(files.directory), _is_static(files.directory)
    if unsupported := modules.keys() - _SUPPORTED_MODULES:
        raise InputError(f"The model {files.name} has an unsupported {min(unsupported)} module. {OBJECT_ADVICE}")
    if is_static:
        max_tokens = config.get("max_length") or _USUAL_MAX_TOKENS
    elif files.name == DEFAULT_MODEL:
        max_tokens = _DEFAULT_MAX_TOKENS
    else:
        max_tokens = transformer.get("max_seq_length") or min(
            config.get("max_position_embeddings", _USUAL_MAX_TOKENS),
            read_config(files.directory, "tokenizer_config.json").get("model_max_length", _USUAL_MAX_TOKENS),
        )
    prompts = {key: prompt for key, prompt in general.get("prompts", {}).items() if prompt}
    names = f"{files.name} {config.get('_name_or_path', '')}"
    prompts = prompts or next((p for pattern, p in _UNDECLARED_PROMPTS.items() if re.search(pattern, names)), {})
    default_prompt = prompts.get(general.get("default_prompt_name"), "")
    return ModelSettings(
        is_static=is_static,
        max_tokens=int(max_tokens),
        pooling=_read_pooling(files, modules["Pooling"], bool(prompts)) if "Pooling" in modules else "mean",
        # The cosine is the dot product of unit vectors.
        normalizes="Normalize" in modules or general.get("similarity_fn_name") != "dot",
        lowercases=bool(transformer.get("do_lower_case")),
        query_prefix=prompts.get("query", default_prompt),
        document_prefix=prompts.get("document") or prompts.get("passage", default_prompt),
    )


def _read_pooling(files: ModelFiles, module_path: str, has_prompts: bool) -> str:
    config, prefix = read_config(files.directory, f"{module_path}/config.json"), "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, value in config.items() if key.startswith(prefix) and value]
    mode = config.get("pooling_mode") or "+".join(_POOLING_MODES.get(flag, flag) for flag in flags)
    if has_prompts and not config.get("include_prompt", True):
        mode = f"{mode} without the prompt"
    if mode not in ("cls", "mean", "max", "lasttoken"):
        raise InputError(f"The model {files.name} has the unsupported pooling mode {mode!r}. {OBJECT_ADVICE}")
    return mode
