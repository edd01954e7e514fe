"""Networks: functions from one text's token ids to a matrix with a vector for each token. All are thread-safe."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from streamidx.embeddings.model_files import OBJECT_ADVICE, ModelFiles, ModelSettings, import_extra, read_config
from streamidx.errors import InputError
from streamidx.kernels.types import F32, I64

Network: TypeAlias = Callable[[I64], F32]


def load_network(files: ModelFiles, settings: ModelSettings) -> Network:
    if settings.is_static:
        return StaticNetwork(files)
    return OnnxNetwork(files) if files.weights.endswith(".onnx") else BertNetwork(files)


def _read_tensors(files: ModelFiles) -> dict[str, np.ndarray]:
    return import_extra("safetensors.numpy").load_file(files.directory / files.weights)


class StaticNetwork:
    """A model2vec table. With a quantized vocabulary, tokens share vectors and have their own weights."""

    def __init__(self, files: ModelFiles) -> None:
        tensors = _read_tensors(files)
        self._table = tensors["embeddings" if "embeddings" in tensors else "embedding.weight"]
        self._mapping, self._weights = tensors.get("mapping"), tensors.get("weights")

    def __call__(self, token_ids: I64) -> F32:
        rows = token_ids if self._mapping is None else self._mapping[token_ids]
        vectors = self._table.take(rows, axis=0).astype(np.float32, copy=False)
        return vectors if self._weights is None else vectors * self._weights[token_ids, None]


class OnnxNetwork:
    """Takes one text a call: dynamic quantization scales by the whole input, so a batch would change each vector."""

    def __init__(self, files: ModelFiles) -> None:
        runtime = import_extra("onnxruntime")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        # The callers' threads use the cores better than parallel operators do.
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = runtime.InferenceSession(files.directory / files.weights, options, ["CPUExecutionProvider"])
        self._input_names = [node.name for node in self._session.get_inputs()]
        self._output_names = [self._session.get_outputs()[0].name]

    def __call__(self, token_ids: I64) -> F32:
        ids = token_ids[None]
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        return self._session.run(self._output_names, {name: inputs[name] for name in self._input_names})[0][0]


class BertNetwork:
    """The BERT encoder in NumPy, for a model that is published without an ONNX graph."""

    def __init__(self, files: ModelFiles) -> None:
        self._config = config = read_config(files.directory, "config.json")
        architecture = config.get("model_type"), config.get("hidden_act"), config.get("position_embedding_type")
        if architecture not in (("bert", "gelu", "absolute"), ("bert", "gelu", None)):
            raise InputError(
                f"The model {files.name} has no ONNX file, and only standard BERT runs without one: its model_type is "
                f"{architecture[0]!r}. Export it to onnx/model.onnx. {OBJECT_ADVICE}"
            )
        self._tensors = {}
        for name, tensor in _read_tensors(files).items():
            name = name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
            self._tensors[name] = tensor.astype(np.float32, copy=False)

    def __call__(self, token_ids: I64) -> F32:
        from scipy.special import ndtr, softmax

        states = self._tensors["embeddings.word_embeddings.weight"][token_ids]
        states += self._tensors["embeddings.position_embeddings.weight"][: len(token_ids)]
        states = self._normalize_layer(
            "embeddings", states + self._tensors["embeddings.token_type_embeddings.weight"][0]
        )
        head_shape = len(token_ids), self._config["num_attention_heads"], -1
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            queries, keys, values = (
                self._apply_linear(f"{layer}.attention.self.{name}", states).reshape(head_shape).swapaxes(0, 1)
                for name in ("query", "key", "value")
            )
            attention = softmax(queries @ keys.swapaxes(1, 2) * keys.shape[2] ** -0.5, axis=2)
            context = (attention @ values).swapaxes(0, 1).reshape(states.shape)
            states = self._add_residual(f"{layer}.attention.output", context, states)
            hidden = self._apply_linear(f"{layer}.intermediate.dense", states)
            states = self._add_residual(f"{layer}.output", hidden * ndtr(hidden), states)
        return states

    def _apply_linear(self, name: str, inputs: F32) -> F32:
        return inputs @ self._tensors[f"{name}.weight"].T + self._tensors[f"{name}.bias"]

    def _add_residual(self, name: str, inputs: F32, residual: F32) -> F32:
        return self._normalize_layer(name, self._apply_linear(f"{name}.dense", inputs) + residual)

    def _normalize_layer(self, name: str, states: F32) -> F32:
        deviations = np.sqrt(states.var(axis=1, keepdims=True) + self._config.get("layer_norm_eps", 1e-12))
        standardized = (states - states.mean(axis=1, keepdims=True)) / deviations
        return standardized * self._tensors[f"{name}.LayerNorm.weight"] + self._tensors[f"{name}.LayerNorm.bias"]
