"""From the MODEL arguments and the options that go with them to models and example inputs."""

from __future__ import annotations

import dataclasses
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hypergraph import Hypergraph, RewriteError, Term, term_from
from hypergraph.terms.axes import Size
from rewrite import loading
from rewrite.cli.hub import open_pretrained
from rewrite.cli.inputs import Example, Input, example_of
from rewrite.cli.python_code import instantiate, users_code

KINDS = "file.py:Name, package.module:Name, zoo:NAME, hf:ID, x.json, x.cyb or x.pt2"


@dataclass(frozen=True)
class Request:
    """The options that say how to make a model. With no `device`, `weights` says whether values are needed."""

    inputs: Sequence[Input]
    sizes: Mapping[str, int]
    graph: str | None
    options: Mapping[str, str]
    device: str | None
    weights: bool = True
    preset: str = "small"


def file_of(spec: str) -> Path | None:
    """The file that a MODEL argument reads, if it is one."""
    return next((path for path in map(Path, (spec, spec.rpartition(":")[0])) if path.is_file()), None)


def open_models(specs: Sequence[str], request: Request) -> tuple[list[Any], Example]:
    """The models, and one example that suits them all."""
    opener = _Opener(request, specs)
    models = [opener.open(spec) for spec in specs]
    if unused := [name for name in request.sizes if name not in opener.used]:
        known = f" The settings are: {', '.join(dict.fromkeys(opener.settings))}." if opener.settings else ""
        raise RewriteError(f"--size {unused[0]} is no setting of the model and no name in --input.{known}")
    if request.graph and not any(spec.lower().endswith(".cyb") for spec in specs):
        raise RewriteError("--graph supplies the sizes of a .cyb file, and none was given")
    if request.options and not any(spec.lower().endswith((".cyb", ".json")) for spec in specs):
        raise RewriteError("--option is for pyncd and .cyb files, and none was given")
    traced = [spec for spec, model in zip(specs, models, strict=True) if _needs_example(model)]
    if not traced:
        if request.inputs and not any(isinstance(model, Term) for model in models):
            raise RewriteError(f"{specs[0]} holds its own input shapes. Leave out --input.")
        return models, Example()
    if opener.example and not request.inputs:
        return models, opener.example
    if not opener.inputs:
        raise RewriteError(
            f"{traced[0]} needs example inputs. Give one --input for each, as in --input 'f32[2,128,64]'."
        )
    return models, example_of(opener.inputs, opener.device)


def _needs_example(model: Any) -> bool:
    return callable(model) and not isinstance(model, Term) and type(model).__name__ != "ExportedProgram"


class _Opener:
    def __init__(self, request: Request, specs: Sequence[str]) -> None:
        self.request = request
        self.inputs = [x.sized(request.sizes) for x in request.inputs]
        self.used = {n for x in request.inputs for n in x.shape if isinstance(n, str)}
        self.settings: list[str] = []
        self.example: Example | None = None
        spares_weights = not request.weights and all(spec.startswith("hf:") for spec in specs)
        self.device = request.device or ("meta" if spares_weights else "cpu")

    def open(self, spec: str) -> Any:
        suffix = Path(spec).suffix.lower()
        if spec.lower().startswith("zoo:") or suffix in (".json", ".cyb"):
            return self._fitted(self._data(spec, suffix))
        if spec.startswith("hf:"):
            model, inputs, used = open_pretrained(spec[3:], self.request.sizes, self.device != "meta")
            self.inputs, self.used = self.inputs or inputs, self.used | used
            return self._placed(model)
        if suffix == ".pt2":
            return _exported(spec)
        if ":" not in spec and suffix != ".py":
            raise RewriteError(f"cannot tell what kind of model {spec!r} is. Write one of {KINDS}.")
        return self._code(spec)

    def _data(self, spec: str, suffix: str) -> Term | Hypergraph:
        request = self.request
        if suffix != ".cyb":
            return loading.load(spec, options=request.options if suffix == ".json" else None, preset=request.preset)
        sizes = {name: size for name, size in request.sizes.items() if name not in self.used}
        self.used |= sizes.keys()
        return loading.load(spec, sizes=sizes, graph=request.graph, options=request.options)

    def _fitted(self, model: Term | Hypergraph) -> Term | Hypergraph:
        """The model with those of the sizes that are its own, and with the shapes of the inputs."""
        names = [*model.settings, *model.sizes] if isinstance(model, Term) else [s.name for s in model.sizes]
        self.settings += names
        sizes: dict[str, Size] = {}
        for given, size in self.request.sizes.items():
            matches = [given] if given in names else [name for name in names if name.lower() == given.lower()]
            if len(matches) == 1:
                sizes[matches[0]] = size
                self.used.add(given)
        if isinstance(model, Hypergraph):
            return dataclasses.replace(term_from(model).graph(**sizes), meta=model.meta) if sizes else model
        model = model.sized(**sizes)
        return model.accepting([(x.shape, x.dtype) for x in self.inputs]) if self.request.inputs else model

    def _code(self, spec: str) -> Any:
        import torch

        with torch.device("meta" if self.device == "meta" else "cpu"):
            model, used = instantiate(spec, self.request.sizes)
        self.used |= used
        if isinstance(model, tuple) and len(model) == 2 and isinstance(model[1], tuple | list):
            model, self.example = model[0], self.example or Example(tuple(model[1]))
        if isinstance(model, Term | Hypergraph):
            return self._fitted(model)
        if not callable(model):
            raise RewriteError(
                f"{spec} gives a {type(model).__name__}, which is no model. Name a module, its class, "
                "a function that returns one, a function of tensors or a term."
            )
        return self._placed(model)

    def _placed(self, model: Any) -> Any:
        if not self.request.device or not _needs_example(model):
            return model
        import torch

        with users_code(f"using --device {self.device}"):
            torch.empty(0, device=self.device)
            return model.to(self.device) if isinstance(model, torch.nn.Module) else model


def _exported(path: str) -> Any:
    if not Path(path).is_file():
        raise RewriteError(f"there is no file {path}. Check the path.")
    import torch

    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(path)
    except Exception as error:
        raise RewriteError(
            f"cannot load {path}: {str(error).strip().splitlines()[0][:200] if str(error).strip() else error!r}. "
            f"Write it with torch.export.save, under a torch no newer than {torch.__version__}."
        ) from error
    finally:
        logging.disable(level)
