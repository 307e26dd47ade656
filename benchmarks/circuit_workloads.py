"""The same circuit in cirkit and in Partita, with the same parameters, and the work that is timed on it."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import peers  # noqa: F401
import torch
from cirkit.backend.torch import semiring, utils
from cirkit.backend.torch.queries import IntegrateQuery, SamplingQuery
from cirkit.pipeline import PipelineContext
from cirkit.symbolic import functional, layers
from cirkit.templates.region_graph import LinearTree, QuadTree
from cirkit.templates.utils import Parameterization, name_to_input_layer_factory, parameterization_to_factory
from cirkit.utils.scope import Scope

import partita
from partita import inputs, optim, regions

semiring.LOG_CLAMP_MIN = utils.LOG_CLAMP_MIN = -math.inf  # else every image has the log-probability -708
VALUES = 256


@dataclass
class Workload:
    """Each side's function gives the log-likelihoods from before any step that it takes."""

    ours: object
    theirs: list

    def check(self):
        ours = self.ours()
        for theirs in self.theirs:
            torch.testing.assert_close(ours, theirs(), rtol=1e-4, atol=0)
        return self


class Twins:
    """cirkit's binary quad-tree of products and sums, or its chain, folded and optimized, over a square image."""

    def __init__(self, side, units, is_squared, device, product, is_chain=False, values=VALUES):
        self.product, self.values = product, values
        self.side, self.units, self.is_squared, self.device = side, units, is_squared, device
        if is_squared:
            weights = parameterization_to_factory(Parameterization(dtype="complex", initialization="uniform"))
            leaves = name_to_input_layer_factory("embedding", num_states=values, weight_factory=weights)
        else:
            weights = parameterization_to_factory(
                Parameterization(activation="softmax", initialization="normal")
            )
            leaves = name_to_input_layer_factory("categorical", num_categories=values)
        graph = LinearTree(side * side) if is_chain else QuadTree((1, side, side), num_patch_splits=2)
        self.symbolic = graph.build_circuit(
            input_factory=leaves,
            sum_product="cp-t" if product == "hadamard" else "tucker",
            sum_weight_factory=weights,
            num_input_units=units,
            num_sum_units=units,
        )
        ring = "complex-lse-sum" if is_squared else "lse-sum"
        self.context = PipelineContext(backend="torch", semiring=ring, fold=True, optimize=True)
        self.peer = self.context.compile(self.symbolic).to(device)
        self.layers = [
            a for a in self.symbolic.topological_ordering() if not isinstance(a, layers.ProductLayer)
        ]
        self.hidden = Scope(range(side * side // 2, side * side))
        self.observed = torch.arange(side * side, device=device) < side * side // 2

    def model(self, kind, change=lambda model: None):
        """A new model of Partita's, after a `change`, whose parameters cirkit's are set to."""
        position = {layer: number for number, layer in enumerate(self.layers)}
        below = self.symbolic.layer_inputs
        graph = [
            [[position[a] for a in below(*below(own))]] if below(own) else min(own.scope)
            for own in self.layers
        ]
        model = kind(
            regions.RegionGraph.from_list(graph), inputs.Categorical(self.values), self.units, self.product
        )
        model.to(self.device)
        with torch.no_grad():
            change(model)
            for layer, stack, index in zip(self.layers, model.plan.stack, model.plan.index, strict=True):
                (parameter,) = layer.params.values()
                theirs, fold = self.context._compiler.state.retrieve_compiled_parameter(*parameter.inputs)
                ours = (model.weights if below(layer) else model.leaves)[stack][index]
                theirs()[fold] = ours if below(layer) or self.is_squared else ours.T
        return model

    def images(self, batch):
        return torch.randint(self.values, (batch, self.side**2), device=self.device)

    @cached_property
    def square(self):
        return functional.multiply(self.symbolic, functional.conjugate(self.symbolic))

    @cached_property
    def partition(self):
        return self.context.compile(functional.integrate(self.square)).to(self.device)

    @cached_property
    def half(self):
        integrated = functional.integrate(self.square if self.is_squared else self.symbolic, self.hidden)
        return self.context.compile(integrated).to(self.device)

    def peer_half_marginals(self, x):
        """cirkit's ways to the probability of an image's upper half. Its constant Z is left out of their time."""
        half = self.half
        if not self.is_squared:
            return [lambda: half(x).flatten(), self.peer_marginal(x, self.observed[None])]
        log_z = self.partition().detach().flatten().real
        return [lambda: half(x).flatten().real - log_z]

    def peer_marginal(self, x, observed):
        """Under any masks, which cirkit takes only for a monotonic circuit."""
        query, hidden = IntegrateQuery(self.peer), ~observed
        return lambda: query(x, integrate_vars=hidden).flatten()

    def peer_log_prob(self, x):
        logs = self.peer(x).flatten()
        return 2 * logs.real - self.partition().flatten().real if self.is_squared else logs


_twins = cache(Twins)


def _pair(kind, side, units, device, product="hadamard"):
    return _twins(side, units, kind is not partita.MonotonicCircuit, device, product)


def likelihood(kind, side, units, batch, device="cpu", product="hadamard"):
    pair = _pair(kind, side, units, device, product)
    model, x = pair.model(kind), pair.images(batch)
    return _queries(lambda: model.log_prob(x), lambda: pair.peer_log_prob(x))


def half_marginal(kind, side, units, batch, device="cpu"):
    pair = _pair(kind, side, units, device)
    model, x = pair.model(kind), pair.images(batch)
    return _queries(lambda: model.log_prob(x, pair.observed), *pair.peer_half_marginals(x))


def masked_marginal(kind, side, units, batch, device="cpu"):
    """Each pixel of each image is observed or not at random."""
    pair = _pair(kind, side, units, device)
    model, x = pair.model(kind), pair.images(batch)
    observed = torch.rand(x.shape, device=device) < 0.5
    return _queries(lambda: model.log_prob(x, observed), pair.peer_marginal(x, observed))


def sampling(kind, side, units, batch, device="cpu"):
    """The check is that both sides' samples have the same mean log-likelihood, within its error."""
    pair = _pair(kind, side, units, device)
    model, query = pair.model(kind), SamplingQuery(pair.peer)
    workload = Workload(lambda: model.sample(batch), [torch.no_grad()(lambda: query(batch)[0])])
    differences = model.log_prob(workload.ours()) - model.log_prob(workload.theirs[0]())
    assert differences.mean().abs() < 5 * differences.std() / math.sqrt(batch)
    return workload


def training_step(kind, side, units, batch, device="cpu", product="hadamard"):
    pair = _pair(kind, side, units, device, product)
    ours, theirs = steps(pair, pair.model(kind), pair.images(batch))
    return Workload(ours, [theirs]).check()


def steps(pair, model, x):
    """Loss, gradient and update. Both sides take a fused Adam, but a unitary circuit takes POGO."""
    theirs = step(lambda: -pair.peer_log_prob(x).sum(), optim.Adam(pair.peer.parameters()))
    return step(lambda: model.loss(x), optimizer_of(model)), theirs


def optimizer_of(model):
    return (optim.POGO if isinstance(model, partita.UnitaryCircuit) else optim.Adam)(model.parameters())


def _queries(*functions):
    ours, *theirs = map(torch.no_grad(), functions)
    return Workload(ours, theirs).check()


def step(loss, optimizer):
    def run():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return -value.detach()

    return run
