"""Every family, from eight threads at once and over many steps. PARTITA_STEPS=10000 makes the trial long."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import models
import psutil
import pytest
import torch
from suite.oracle import close

import partita

pytestmark = pytest.mark.host
STEPS = int(os.environ.get("PARTITA_STEPS", 300))
CIRCUITS = partita.MonotonicCircuit, partita.SquaredCircuit, partita.UnitaryCircuit


def formula():
    return partita.CNF([[v, -v - 1, v + 2] for v in range(1, 11)], num_vars=14).compile()


def ring(size):
    return partita.MarkovNetwork([3] * size, {(v, (v + 1) % size): torch.rand(3, 3) for v in range(size)})


def circuit(kind):
    return kind(partita.regions.quad_tree(4, 4), partita.inputs.Categorical(3), 3)


def tree_jobs():
    def answers(scores):
        d = partita.DependencyCRF(scores)
        return d.marginals, d.argmax, d.entropy, d.sample(3, torch.Generator().manual_seed(0))

    batches = [torch.randn(8, size, size) for size in range(10, 42)]
    return [lambda scores=scores: answers(scores) for scores in batches]


def structured_jobs():
    scores = {name: models.scores_of(name) for name in models.MODELS if name != "Autoregressive"}
    return [lambda name=name: models.build(name, scores[name]).log_partition for name in scores]


def logic_jobs():
    shared, weights = formula(), torch.randn(2, 5, 14)
    return [
        shared.count,
        lambda: shared.weighted_count(*weights),
        lambda: shared.distribution(*weights).marginals,
    ]


def network_jobs():
    shared = ring(6)
    return [lambda v=v: shared.given({v: v % 3}).marginals[5] for v in range(5)]


def circuit_jobs():
    rows, jobs = torch.randint(3, (50, 16)), []
    for shared in map(circuit, CIRCUITS):
        jobs.append(lambda c=shared: torch.autograd.grad(c.loss(rows), [*c.parameters()]))
        jobs.append(torch.no_grad()(lambda c=shared: c.log_prob(rows, rows > 0)))
    return jobs


@pytest.mark.parametrize("family", [tree_jobs, structured_jobs, logic_jobs, network_jobs, circuit_jobs])
def test_eight_threads_get_the_serial_answers(family):
    """The threads go first, so they also race to fill whatever a shared model keeps."""
    jobs = [job for job in family() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        close(list(pool.map(lambda job: job(), jobs)), [job() for job in jobs], 1e-6)


def structured_step():
    layer = partita.nn.CRF(5, batch_first=True)
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)

    def step(batch, size):
        scores, lengths = (
            torch.randn(batch, size, size, requires_grad=True),
            torch.randint(1, size + 1, (batch,)),
        )
        likelihood = layer(torch.randn(batch, size, 5), torch.randint(5, (batch, size)))
        optimizer.zero_grad()
        (partita.DependencyCRF(scores, lengths).log_partition.sum() - likelihood).backward()
        optimizer.step()

    return step


def logic_step():
    loss = partita.nn.SemanticLoss(formula())
    return lambda batch, size: loss(torch.randn(batch, size, 14, requires_grad=True)).backward()


def network_step():
    network = ring(40)
    return lambda batch, size: network.given(dict.fromkeys(random.sample(range(40), size), 0)).log_partition


def circuit_step():
    monotonic, squared, unitary = map(circuit, CIRCUITS)
    optimizers = {
        monotonic: torch.optim.SGD(monotonic.parameters(), 1e-3),
        squared: torch.optim.SGD(squared.parameters(), 1e-3),
        unitary: partita.optim.POGO(unitary.parameters(), 1e-3),
    }

    def step(batch, size):
        model, optimizer = random.choice(list(optimizers.items()))
        optimizer.zero_grad()
        model.loss(torch.randint(3, (batch * size, 16)), torch.rand(16) < size / 30).backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("family", [structured_step, logic_step, network_step, circuit_step])
def test_memory_stays_flat_while_lengths_change(family):
    random.seed(0)
    step, sizes = family(), []
    for _ in range(2):
        for _ in range(STEPS // 2):
            step(random.randint(1, 16), random.randint(2, 40))
        sizes.append(psutil.Process().memory_info().rss)
    print(f"{family.__name__}: {sizes[1] - sizes[0]:,} bytes more after the second {STEPS // 2:,} steps")
    assert sizes[1] - sizes[0] < 8 << 20
