"""Tells from an op's name which layer it belongs to, and which phase of the step."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping

from keras_perfkit.profiling.reading.hlo import XLA_COLLECTIVE, Op
from keras_perfkit.records.traces import COLLECTIVES, LOSS_SCOPE, METRICS_SCOPE, ModelOutline

PHASES = ("forward", "backward", "loss", "optimizer", "metrics", "unattributed")

_CONTROL_FLOW = re.compile(
    r"(?<![^/])((body|cond|then|else)/_\d+|while/(body|cond)(/_\d+)?|"
    r"(while|cond|replica|update|(Stateful)?PartitionedCall)(_\d+)*)/"
)
_KERAS_OPTIMIZERS = {
    *("adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "ftrl", "lamb", "lion"),
    *("loss_scale_optimizer", "muon", "nadam", "rmsprop", "sgd"),
}
# Scopes that TensorFlow's functions open inside a layer's.
_FUNCTION_SCOPE = re.compile(
    r"(batchnorm|moments|convolution|depthwise|einsum|stateless_\w+|clip_by_\w+|resize|zeros|ones|"
    r"embedding_lookup|strided_slice|Tensor\w+|Bias\w+|Mat[A-Z]\w+|Gelu|\w+Optimizer|"
    r".*->.*)(_\d+)?"
)
_GRADIENT_SCOPES = {"gradient_tape", "gradients"}
_GRADIENT_CALL = re.compile(r"(.*?)((?:Stateful)?PartitionedCall(?:_\d+)?)/(gradients/.*)")
_COLLECTIVE_OP = re.compile(rf"_?(Collective|Nccl|c10d_)|{XLA_COLLECTIVE.pattern}")


def find_layer(
    scopes: Iterable[str], paths: Collection[str], owners: Mapping[tuple[str, str], str]
) -> str | None:
    """The deepest of `paths` that holds these scopes. A second use adds a number to a scope.

    `owners` has the name of the layer behind a scope, by its parent's path and that scope.
    """
    found = ""
    for scope in scopes:
        for name in (owners.get((found, scope), scope), _unnumbered(scope)):
            if (path := f"{found}/{name}".lstrip("/")) in paths:
                found = path
                break
    return found or None


class Attribution:
    """Without the model's outline, its layers are guessed from the names of the `ops`."""

    def __init__(self, ops: Collection[Op], outline: ModelOutline | None) -> None:
        scopes = [_scopes(op) for op in ops if op.type != "ReadVariableOp"]
        self._optimizers = _KERAS_OPTIMIZERS | set(outline.optimizers if outline else ())
        # Keras gives metrics no scope, so they are what is left of its own step.
        is_plain = outline is None or outline.has_plain_step
        self._rest_is_metrics = is_plain and any(LOSS_SCOPE in each for each in scopes)
        self._metric_ops = set(outline.metric_ops if outline else ())
        self._model = outline.name if outline else None
        self._owners: dict[tuple[str, str], str] = {}
        self._callers: dict[str, list[str]] = {}
        self._callers_of_ops: dict[str, list[str]] = {}
        if outline:
            for call in outline.nested_calls:
                if _scopes(Op(f"{call.scope}/", "")):  # Or it is the step itself.
                    self._callers.setdefault(call.name, []).append(call.scope)
                    for name in call.ops:
                        self._callers_of_ops.setdefault(name, []).append(call.scope)
            for layer in outline.layers:
                parent, _, name = layer.path.rpartition("/")
                self._owners |= {(parent, scope): name for scope in layer.scopes}
            self._roots, self._paths = {outline.name}, {layer.path for layer in outline.layers}
        else:
            self._roots, self._paths = self._guess_layers(scopes)

    def places(self, op: Op) -> list[tuple[str, str | None]]:
        """Several if layers share a compiled function. Their calls of it cost the same."""
        callers, inner = self._callers_of(op)
        names = [f"{scope}/{inner}" for scope in callers] or [op.name]
        return [self.place(op._replace(name=name)) for name in names]

    def _callers_of(self, op: Op) -> tuple[list[str], str]:
        """The scopes that called its function, if its name lacks them, and its name in there."""
        # XLA turns the function "__forward_f_12" into the program "a_forward_f_12__.3".
        function = "_" + op.program[1:].rpartition("__")[0].partition("__Xla")[0]
        if function in self._callers:
            return self._callers[function], op.name
        if (call := _GRADIENT_CALL.fullmatch(op.name)) and not _scopes(Op(call[1], "")):
            return self._callers.get(call[2], []), call[3]
        # One that XLA inlined into a loop of steps has left nothing but the names of its ops.
        inner = op.name.removeprefix("while/")
        return self._callers_of_ops.get(inner, []) if op.program else [], inner

    def place(self, op: Op) -> tuple[str, str | None]:
        """The op's phase, and its layer if it has one."""
        if _COLLECTIVE_OP.match(op.type):
            return COLLECTIVES, None
        scopes = _scopes(op)
        is_backward = not _GRADIENT_SCOPES.isdisjoint(scopes)
        outermost = next((each for each in scopes if each not in _GRADIENT_SCOPES), "")
        root = self._roots & {outermost, _unnumbered(outermost)}
        if not root and self._is_optimizer(outermost):
            return "optimizer", None
        if _unnumbered(outermost) == LOSS_SCOPE:
            return "loss", None
        if outermost == METRICS_SCOPE:
            return "metrics", None
        inner = scopes[scopes.index(outermost) + 1 :] if root else scopes
        # An op of a model's own, such as `x + y` between layers, goes to the model.
        if layer := find_layer(inner, self._paths, self._owners) or min(root, default=None):
            return "backward" if is_backward else "forward", layer
        if op.is_differentiated:  # JAX gives the model itself no scope.
            return "backward" if is_backward else "forward", self._model
        if is_backward or "AddN" in op.name:
            return "backward", None
        if _CONTROL_FLOW.sub("", op.name).partition("/")[0] in self._metric_ops:
            return "metrics", None
        is_of_the_loop = op.name.startswith("while") and "PartitionedCall" not in op.name
        is_metric = self._rest_is_metrics and op.name.rpartition("/")[2] and not is_of_the_loop
        return "metrics" if is_metric else "unattributed", None

    def _is_optimizer(self, scope: str) -> bool:
        return scope in self._optimizers or _unnumbered(scope).lower() in self._optimizers

    def _guess_layers(self, all_scopes: list[list[str]]) -> tuple[set[str], set[str]]:
        trained = {each[1] for each in all_scopes if each[1:] and each[0] in _GRADIENT_SCOPES}
        paths: set[str] = set()
        for scopes in all_scopes:
            is_forward = scopes and _GRADIENT_SCOPES.isdisjoint(scopes) and scopes[0] != LOSS_SCOPE
            if is_forward and not self._is_optimizer(scopes[0]):
                layers = _layer_scopes(scopes)
                if layers and (layers[0] in trained or not trained):
                    paths.update(itertools.accumulate(layers, "{}/{}".format))
        roots = {path for path in paths if "/" not in path}
        if len(roots) > 1:
            return set(), paths
        return roots, {path.partition("/")[2] for path in paths - roots}


def _layer_scopes(scopes: list[str]) -> list[str]:
    # The body of a loop repeats the scopes round it.
    end = scopes.index(scopes[0], 1) if scopes[0] in scopes[1:] else len(scopes)
    return list(itertools.takewhile(lambda each: not _FUNCTION_SCOPE.fullmatch(each), scopes[:end]))


def _scopes(op: Op) -> list[str]:
    return _CONTROL_FLOW.sub("", op.name).split("/")[:-1]


def _unnumbered(scope: str) -> str:
    return re.sub(r"_\d+$", "", scope)
