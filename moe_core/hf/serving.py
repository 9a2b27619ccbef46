"""`transformers serve`, with its models loaded by `load_model`. The server is transformers' own."""

from collections.abc import Sequence
from typing import Any, cast

import typer
from transformers import PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import decision_model_class, parse_model_id

from moe_core.checkpoint.files import ModelFiles

from .adapters import files_of_base
from .loading import load_model
from .stored import StoredArchitecture
from .tokenizer import load_tokenizer


def serve(arguments: Sequence[str], settings: dict[str, Any]) -> None:
    """`arguments` are those of `transformers serve`, and `settings` are `load_model`'s."""
    app = typer.Typer(add_completion=False)
    app.command()(Serve)
    options = typer.main.get_command(app).make_context("transformers serve", [*arguments]).params
    if options["trust_remote_code"]:
        raise ValueError("--trust-remote-code: moe-core never runs a checkpoint's code")
    if options["quantization"]:
        raise ValueError("--quantization skips the experts: use --quantize")
    _Server(settings, **options)


class _Server(Serve):
    def __init__(self, settings: dict[str, Any], **options: Any) -> None:
        self._settings = settings
        super().__init__(**options)  # which builds its loader, and runs until it is stopped

    @property
    def loader(self) -> ModelLoader:
        return self._loader

    @loader.setter
    def loader(self, stock: ModelLoader) -> None:
        self._loader = _Loader(stock, self._settings)


class _Loader(ModelLoader):
    """A copy of it is sent to the process that runs the model."""

    def __init__(self, stock: ModelLoader, settings: dict[str, Any]) -> None:
        vars(self).update(vars(stock))
        self._settings = settings

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        source = StoredArchitecture(_files(model_id)[0])
        return source.config, source.generation_config

    def load_processor(self, model_id: str) -> Any:
        files, is_adapter = _files(model_id)
        if not (is_adapter or files.gguf):
            return super().load_processor(model_id)  # which may take images too
        name, revision, gguf_file = parse_model_id(model_id)
        return load_tokenizer(name, revision=revision, gguf_file=gguf_file)

    def _load_model(self, model_id: str, *progress: Any, **more_progress: Any) -> PreTrainedModel:
        files, is_adapter = _files(model_id)
        if not files.gguf and decision_model_class(model_id) is not None:
            raise ValueError(f"{model_id} has a decision head, which load_model does not open")
        name, revision, gguf_file = parse_model_id(model_id)
        model: Any = load_model(
            name,
            self.dtype,
            revision=revision,
            gguf_file=gguf_file,
            attn_implementation=self.attn_implementation,
            device_map=self.device,
            **self._settings,
        )
        # An adapter's layers sit inside its base, which is the kind of model that the server takes.
        return cast(PreTrainedModel, model.get_base_model() if is_adapter else model)


def _files(model_id: str) -> tuple[ModelFiles, bool]:
    name, revision, gguf_file = parse_model_id(model_id)
    return files_of_base(name, gguf_file, {"revision": revision})
