import itertools
from functools import reduce

import pytest
import torch
from suite import Structure, Suite
from suite.oracle import close

from partita import FactoredChainCRF, FactorialHMM


@pytest.mark.few_kernels
class TestFactorialHMM(Suite):
    def shapes(self, size):
        return [(size, 4), (2, 2, 2), (2, 2)]

    def build(self, scores, lengths):
        emission, transition, init = scores
        return FactorialHMM(transition, emission, init, lengths)

    def structures(self, length):
        for path in itertools.product(itertools.product(range(2), repeat=2), repeat=length):
            joint = [(t, 2 * first + second) for t, (first, second) in enumerate(path)]
            steps = [(m, new[m], old[m]) for old, new in itertools.pairwise(path) for m in range(2)]
            yield Structure([joint, steps, list(enumerate(path[0]))], [list(states) for states in path])


@pytest.mark.parametrize(("chains", "states"), [(1, 3), (3, 5), (4, 2)])
def test_it_is_the_chain_over_joint_states(chains, states):
    shapes = (chains, states, states), (2, 9, states**chains), (chains, states)
    transition, emission, init = scores = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    d = FactorialHMM(*scores, [9, 5])
    joint = [reduce(torch.kron, table.exp()).log() for table in (transition, init)]
    chain = FactoredChainCRF(emission, *joint, lengths=[9, 5])
    close(*([x.log_partition, torch.autograd.grad(x.log_partition.sum(), scores)] for x in (d, chain)))
    by_chain = chain.marginals.unflatten(-1, [states] * chains).movedim(1 + chains, 2)
    close(d.chain_marginals[:, :, -1], by_chain.reshape(2, 9, states, -1).sum(-1))


def test_states_far_below_the_rest_are_kept_when_no_other_leads_on():
    emission = 1000 * torch.randn(2, 4, 125).double()
    d = FactorialHMM(torch.eye(5).double().log().expand(3, 5, 5), emission, torch.zeros(3, 5).double())
    close(d.log_partition, emission.sum(1).logsumexp(-1))


def test_bad_arguments():
    transition, emission, init = torch.zeros(2, 3, 3), torch.zeros(5, 9), torch.zeros(2, 3)
    for arguments, message in (
        ((transition, emission.view(5, 3, 3), init), r"emission must have shape \(..., N, 9\)"),
        ((transition, emission, init.T), "init must have shape"),
        ((transition[:0], emission[:, :1], init[:0]), "number of chains"),
        ((torch.zeros(99, 1, 1), emission[:, :1], torch.zeros(99, 1)), "number of chains"),
    ):
        with pytest.raises(ValueError, match=message):
            FactorialHMM(*arguments)
    with pytest.raises(ValueError, match="states must lie between 0 and 2"):
        FactorialHMM(transition, emission, init).to_event([[0, 3]] * 5)
