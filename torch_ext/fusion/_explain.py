"""Runs a model once as `accelerate` would have it, and notes what became of each layer."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from torch_ext._ops import run
from torch_ext._ops.op import Step
from torch_ext.fusion import _adapters, _calls, _mixers
from torch_ext.fusion._accelerate import expect_model, served
from torch_ext.fusion._attachment import Attachment, attach, can_attach
from torch_ext.fusion._eager import Fuser, fused_run
from torch_ext.fusion._matcher import Matcher, Site
from torch_ext.fusion._programs import Function
from torch_ext.fusion._replay import replayer
from torch_ext.fusion._report import Log
from torch_ext.fusion._source import effects, reader
from torch_ext.fusion._source.frame import Rest
from torch_ext.nn._converted import Layer

_LOG: contextvars.ContextVar[Log] = contextvars.ContextVar("log")


def explain(model: Module, *inputs: object, **keywords: object) -> None:
    """Prints what runs each layer once the model is accelerated, what is fused, and what is left.

    The model, accelerated or not, is called once on the inputs, and is then as it was before.
    """
    log = Log(expect_model("explain", model))
    with _undone(model), _watched(model, log):
        model(*inputs, **keywords)
    print(log.report(replayer.describe(model)))


@contextlib.contextmanager
def _undone(model: Module) -> Iterator[None]:
    """Puts the running statistics and the random state back."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    gpus = {tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)


@contextlib.contextmanager
def _watched(model: Module, log: Log) -> Iterator[None]:
    """Hooks would stop fusion, so every module gets an attachment that takes notes."""
    modules = [module for module in model.modules() if can_attach(module)]
    before = [vars(module).get(_adapters.ATTACHMENT) for module in modules]
    log.served = {module for module in served(model) if not isinstance(module, Layer)}
    tokens = _LOG.set(log), run.observer.set(_note_step)
    try:
        for module in modules:
            attach(module, _Witness)
        yield
    finally:
        _LOG.reset(tokens[0])
        run.observer.reset(tokens[1])
        for module, attachment in zip(modules, before, strict=True):
            vars(module)[_adapters.ATTACHMENT] = attachment
            if attachment is None:
                del vars(module)[_adapters.ATTACHMENT]


def _note_step(step: Step, result: Tensor | None) -> None:
    log = _LOG.get()
    layer, others, optional = vars(step).get("origin") or (None, (), ())
    if layer is None:
        layer = log.callers[-1] if log.callers else log.model
    if result is None:
        for one in (layer, *others):
            log.leave(one, step.why_left)
    else:
        has_kernel = result.is_cpu or result.is_cuda
        log.note(layer, step, torch.ops.torch_ext._take_last_kernel(result) if has_kernel else "")
        for one in others:
            log.fuse(one)
    done = {fact.counts_as for fact in step.describe() if fact.holds and result is not None}
    for one, is_padding in optional:
        if done & ({"paddings"} if is_padding else {"activations", "gates"}):
            log.fuse(one)
        elif is_padding:
            log.leave(one, "its copy is needed, by backward or by the tuned kernel")
        else:
            log.leave(one, "what comes before it ran as stock, as a sum that broadcasts does")


def _place(code: CodeType, line: int) -> str:
    return f"{code.co_name} at {Path(code.co_filename).name}:{line}"


def _note_unreadable(function: Function | None) -> None:
    if function is not None and function.reason:
        code = getattr(inspect.unwrap(function.function), "__code__", function.code)
        _LOG.get().unread[_place(code, code.co_firstlineno)] = function.reason


class _Reviewer(Fuser):
    def is_served(self, layer: Module) -> bool:
        return layer in _LOG.get().served

    def skip(self, layer: Module, input: object) -> object:
        _LOG.get().idle.add(layer)
        return input

    def call_apart(self, function: FunctionType) -> Callable[..., object]:
        apart = Function(function, type(self))
        _note_unreadable(apart)
        return apart

    def review(self, matcher: Matcher, rest: Rest | None) -> None:
        log = _LOG.get()
        if rest is not None and rest.reason:
            log.unread[_place(rest.body.code, rest.body.statements[0].lineno)] = rest.reason
        for site in matcher.sites:
            site.changes["origin"] = _origin_of(site)
        hosts = {site.changes["origin"][0] for site in matcher.sites}  # type: ignore[index]
        for node in matcher.graph.nodes:
            scope = node.meta.get("scope")
            is_called = scope and node.target is reader.call and node.args[0] is scope[-1]
            if scope and not is_called and node not in matcher.owners and scope[-1] not in hosts:
                layer = scope[-1].meta["value"]
                log.leave(layer, _why_alone(matcher, node) if _calls.activation_of(node) else None)


def _origin_of(site: Site) -> tuple[object, ...]:
    """The step's own layer, the others that it always stands for, and those that it may.

    A function's layer is the module that calls it, or None for the one whose `forward` this is.
    """
    scopes = {node: node.meta["scope"][-1] for node in site.nodes if node.meta["scope"]}
    layers = {node: one for node, one in scopes.items() if not one.meta["value"]._modules}
    ends = site.nodes if site.source else site.nodes[-1:]
    optional = [node for node in ends if node.target is F.pad or _calls.activation_of(node)]
    others = [layer for node, layer in layers.items() if node not in optional]
    if site.source is None:
        own = others[0] if others else scopes.get(site.nodes[0])
    else:
        (call,) = (node for node in site.nodes if node.target is fused_run)
        own = site.source[1] or scopes.get(call)
    optional = [node for node in optional if layers.get(node, own) is not own]
    maybe = tuple((layers[node], node.target is F.pad) for node in optional)
    return own, tuple(one for one in others if one is not own), maybe


def _why_alone(matcher: Matcher, activation: Node) -> str:
    (source,) = activation.all_input_nodes
    site = matcher.owners.get(source)
    if site is None:
        is_input = source.op == "placeholder"
        return (
            "its input comes from code that is read apart"
            if is_input
            else "it follows no layer of ours"
        )
    if len(source.users) > 1:
        return "its input has another reader"
    if "activation" not in site.hosts:
        return "the layer before it cannot take it on"
    return "a call before it might change what would be fused"


class _Witness(Attachment):
    fuser = _Reviewer

    def call(
        self, module: Module, arguments: Sequence[object], keywords: Mapping[str, object]
    ) -> object:
        log, reason = _LOG.get(), None
        if effects.is_watched(module) or effects.has_global_hooks():
            log.watched.add(module)
        log.callers.append(module)
        try:
            if module in log.served:
                result = super().call(module, arguments, keywords)
                _note_unreadable(self._function)
            else:
                result = Module._call_impl(module, *arguments, **keywords)
        finally:
            log.callers.pop()
        if type(module) in _calls.ACTIVATION_LAYERS:
            reason = (
                "it has a hook"
                if module in log.watched
                else "it is called by code that we do not read"
            )
        if module not in log.ours:
            log.leave(module, reason)
        for one in _mixers.filters_of(module) if module in log.ours else ():
            log.fuse(one)
        return result
