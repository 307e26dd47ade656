"""Every query of a structured distribution, as rows. `sequences.py` and `trees.py` list the models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cases
from harness import Contender

import partita
from sweeps.frame import Race, Row

BATCH, TINY = 13, 6
QUERIES = (*cases.QUERIES, "decode", "max_marginals", "expectation", "exact_count", "gumbel_crf")
DRAWN = ("sample", "gumbel_crf")


@dataclass
class Model:
    """`workload(lengths, width)` gives each library's version, as in `workloads.py`.

    `widths` are the tiny and the usual count of labels, and `terms(length, width)` counts one item's products.
    """

    name: str
    workload: Callable
    length: int
    widths: tuple[int, int]
    terms: Callable[[int, int], float]
    queries: tuple[str, ...] = QUERIES

    def rows(self):
        return [Row(self.name, query, partial(self.race, query)) for query in self.queries]

    def race(self, query, conditions):
        lengths = conditions.lengths(
            *conditions.pick((1, TINY), (BATCH, self.length), (10 * BATCH, self.length))
        )
        width = self.widths[conditions.size != "tiny"]
        libraries = self.workload(lengths, width)
        for library in libraries.values():
            library.scale(conditions.scale)
        contenders = {name: library.contender(query) for name, library in libraries.items()}
        ours = contenders.pop("Partita")
        peers = {name: peer for name, peer in contenders.items() if peer}

        def reference():
            with partita.use_backend("portable"):
                return ours.answer(ours.run())

        if query in DRAWN:
            ours = Contender(ours.run, partial(_valid_draws, libraries["Partita"]))
            peers = {name: Contender(peer.run, lambda _: True) for name, peer in peers.items()}
        terms = sum(self.terms(length, width) for length in lengths.tolist())
        moved = sum(leaf.nbytes for leaf in libraries["Partita"].leaves) + _bytes(ours) * (not peers)
        return Race(ours, peers, (lambda: True) if query in DRAWN else reference, 5e-3, moved, 2 * terms)


def _valid_draws(library, draws):
    draws = [part.round() for part in draws] if isinstance(draws, tuple) else draws.detach().round()
    return bool(library.build(*library.leaves).log_prob(draws).isfinite().all())


def _bytes(contender):
    return getattr(contender.run(), "nbytes", 0)
