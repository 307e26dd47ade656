"""The best spanning trees of a directed graph (Chu and Liu, 1965; Edmonds, 1967; Camerini et al., 1980).

Scores are `[head, child, label]` for one item's words, with the root's arcs on the diagonal. A tree is one
*choice* per child: `head * labels + label`.
"""

import heapq
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partita.jit import jit

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# A rule requires or forbids one choice of a word, and follows the rule before it, or -1.
_BEFORE, _WORD, _CHOICE, _IS_REQUIRED = range(4)


class _Nodes(NamedTuple):
    """The words, and then the cycles that they were contracted into. The root is the last head."""

    entering: Floats  # [node, head]: the best arc, less the arcs that it would displace
    target: Ints  # [node, head]: the word at which that arc enters the node
    source: Ints  # the head that the node takes, or -1 if a cycle's arc displaced that
    parent: Ints  # the cycle that the node is part of, or -1
    entry: Ints  # the word at which the best tree enters the node


@jit
def live_scores(padded: Any, words: int) -> tuple[Floats, float]:
    """An item's own scores, and the size of the largest that is not -inf. That is NaN if one is NaN or +inf."""
    labels = padded.shape[2]
    scores, largest, faults = np.empty((words, words, labels)), 0.0, 0
    for head in range(words):
        given, own = padded[head].reshape(-1), scores[head].reshape(-1)
        for place in range(len(own)):
            own[place] = score = given[place]
            faults += not score < inf
            if abs(score) > largest and score > -inf:
                largest = abs(score)
    return scores, nan if faults else largest


@jit
def best_tree(scores: Floats, multiroot: bool, tree: Ints) -> None:
    """Fill in the choices, if there is a tree, in O(N^2) time."""
    arcs, labels = _best_arcs(scores)
    _solve(arcs, labels, scores.shape[2], multiroot, tree)


@jit
def best_trees(scores: Floats, multiroot: bool, trees: Ints) -> None:
    """Fill the rows of `trees` with the best, in order, for as long as there are any. Each takes O(N^2) time.

    A *class* is the trees that meet a chain of rules. Its best tree is listed, and a heap has the score of its
    second best, with a word at which the two differ. To list that one, the class is split on the word's choice.
    """
    arcs, labels = _best_arcs(scores)
    rules, spare = np.empty((2 * len(trees), 4), np.int64), np.empty(len(scores), np.int64)
    classes, unsolved = [(inf, 0, 0, 0)], [(-1, 0)]  # a class is its last rule, and the row of its best tree
    for row in range(len(trees)):
        for rule, listed in unsolved:
            own_arcs, own_labels = _narrowed(scores, arcs, labels, rules, rule)
            tree = trees[row] if listed == row else spare
            score, nodes = _solve(own_arcs, own_labels, scores.shape[2], multiroot, tree)
            if score > -inf:
                loss, word = _cheapest_change(scores, rules, rule, nodes, multiroot, tree, trees[listed])
                heapq.heappush(classes, (loss - score, rule, listed, word))
        cost, rule, listed, word = heapq.heappop(classes)
        if cost == inf:
            return
        for is_required in range(2):
            new = rules[2 * row + is_required]
            new[_BEFORE], new[_IS_REQUIRED] = rule, is_required
            new[_WORD], new[_CHOICE] = word, trees[listed, word]
        unsolved = [(2 * row, row + 1), (2 * row + 1, listed)]


@jit
def _solve(arcs: Floats, labels: Ints, count: int, multiroot: bool, tree: Ints) -> tuple[float, _Nodes]:
    """Fill in the choices of the best tree of `arcs[child, head]`, where there are `count` labels, and score it."""
    root = words = len(arcs)
    shape = 2 * words, words + 1
    source, parent, entry = np.full(2 * words, -1), np.full(2 * words, -1), np.empty(2 * words, np.int64)
    nodes, score = _Nodes(np.empty(shape), np.empty(shape, np.int64), source, parent, entry), 0.0
    if not _choose_heads(arcs, multiroot, nodes):
        return -inf, nodes
    for node in range(2 * words - 1, -1, -1):
        if source[node] >= 0:
            inner = child = entry[node] = nodes.target[node, source[node]]
            head = child if source[node] == root else source[node]
            tree[child], score = head * count + labels[child, head], score + arcs[child, head]
            while inner != node:  # this arc displaces those of the nodes that it enters
                source[inner], entry[inner], inner = -1, child, parent[inner]
    return score, nodes


@jit
def _choose_heads(arcs: Floats, multiroot: bool, nodes: _Nodes) -> bool:
    """Each node takes its best arc, and a cycle of those becomes a new node. It fails if there is no tree.

    Without `multiroot`, a node takes the root only if nothing else enters it, which is right because a second
    root is worse than any score.
    """
    entering, target, source, _, _ = nodes
    root = words = len(arcs)
    for child in range(words):
        for head in range(words):
            entering[child, head], target[child, head] = arcs[child, head], child
        entering[child, root], target[child, root] = arcs[child, child], child
    outermost = np.arange(words)
    node, count, roots = 0, words, 0
    while node < count:
        best, taken = entering[node, root] if multiroot else -inf, root
        for head in range(words):
            if entering[node, head] > best and outermost[head] != node:
                best, taken = entering[node, head], head
        source[node], roots = taken, roots + (taken == root)
        if entering[node, taken] == -inf or (roots > 1 and not multiroot):
            return False
        if _closes_cycle(node, source, outermost):
            _contract(node, count, nodes, outermost)
            count += 1
        node += 1
    return True


@jit
def _closes_cycle(node: int, source: Ints, outermost: Ints) -> bool:
    above = node
    while 0 <= source[above] < len(outermost):
        above = outermost[source[above]]
        if above == node:
            return True
    return False


@jit
def _contract(member: int, cycle: int, nodes: _Nodes, outermost: Ints) -> None:
    entering, target, source, parent, _ = nodes
    entering[cycle] = -inf
    while parent[member] < 0:
        parent[member], displaced = cycle, entering[member, source[member]]
        for head in range(entering.shape[1]):
            if entering[member, head] - displaced > entering[cycle, head]:
                entering[cycle, head] = entering[member, head] - displaced
                target[cycle, head] = target[member, head]
        member = outermost[source[member]]
    for word in range(len(outermost)):
        if parent[outermost[word]] == cycle:
            outermost[word] = cycle


@jit
def _best_arcs(scores: Floats) -> tuple[Floats, Ints]:
    """Each arc's best score and label, as `[child, head]`."""
    words, _, count = scores.shape
    arcs, labels = np.empty((words, words)), np.empty((words, words), np.int64)
    for head in range(words):
        for child in range(words):
            best, found = scores[head, child, 0], 0
            for label in range(1, count):
                score = scores[head, child, label]
                best, found = max(best, score), label if score > best else found
            arcs[child, head], labels[child, head] = best, found
    return arcs, labels


@jit
def _allows(rules: Ints, rule: int, word: int, choice: int) -> bool:
    while rule >= 0:
        if rules[rule, _WORD] == word and (rules[rule, _CHOICE] == choice) != rules[rule, _IS_REQUIRED]:
            return False
        rule = rules[rule, _BEFORE]
    return True


@jit
def _narrowed(scores: Floats, arcs: Floats, labels: Ints, rules: Ints, last: int) -> tuple[Floats, Ints]:
    """The `_best_arcs` that a chain of rules allows."""
    arcs, labels, count, rule = arcs.copy(), labels.copy(), scores.shape[2], last
    while rule >= 0:
        word, (head, label) = rules[rule, _WORD], divmod(rules[rule, _CHOICE], count)
        if rules[rule, _IS_REQUIRED]:
            arcs[word] = -inf
            arcs[word, head], labels[word, head] = scores[head, word, label], label
        else:
            arcs[word, head], labels[word, head] = _best_label(scores, rules, last, head, word, label)
        rule = rules[rule, _BEFORE]
    return arcs, labels


@jit
def _best_label(scores: Floats, rules: Ints, rule: int, head: int, word: int, but: int) -> tuple[float, int]:
    """The score and label of an arc at its best, if it may not have one label or break a chain of rules."""
    best, count = (-inf, 0), scores.shape[2]
    for label in range(count):
        score = scores[head, word, label]
        if score > best[0] and label != but and _allows(rules, rule, word, head * count + label):
            best = score, label
    return best


@jit
def _cheapest_change(
    scores: Floats, rules: Ints, rule: int, nodes: _Nodes, multiroot: bool, tree: Ints, listed: Ints
) -> tuple[float, int]:
    """How far a class's second best tree is behind the `listed` one, and a word at which they differ."""
    losses, heads = np.empty(len(tree)), np.empty_like(tree)
    for word, choice in enumerate(tree):
        if choice != listed[word]:  # the two tie
            return 0.0, word
        heads[word], label = divmod(choice, scores.shape[2])
        other, _ = _best_label(scores, rules, rule, heads[word], word, label)
        losses[word] = scores[heads[word], word, label] - other
    _try_other_arcs(nodes, heads, multiroot, losses)
    cheapest = 0
    for word, loss in enumerate(losses):
        cheapest = word if loss < losses[cheapest] else cheapest
    return losses[cheapest], cheapest


@jit
def _try_other_arcs(nodes: _Nodes, heads: Ints, multiroot: bool, losses: Floats) -> None:
    """Lower each word's loss to that of a tree in which the node that it enters takes another arc.

    The second best tree is one of those, and the new arc's head is not below the word.
    """
    entering, _, source, parent, entry = nodes
    root, is_below = len(heads), _descendants(heads)
    for node in range(len(source)):
        if source[node] < 0:
            continue
        word, taken, other = entry[node], entering[node, source[node]], -inf
        for head in range(root + multiroot):
            if head != source[node] and not is_below[word, head]:
                other = max(other, entering[node, head])
        losses[word] = min(losses[word], taken - other)
        cycle = parent[node]
        if cycle >= 0:  # its head could enter at this node instead
            top = entry[cycle]
            above = root if heads[top] == top else heads[top]
            losses[top] = min(losses[top], entering[cycle, above] - (entering[node, above] - taken))


@jit
def _descendants(heads: Ints) -> NDArray[np.bool_]:
    """Whether `[above, word]` is the word itself or an ancestor. The last word is the root."""
    is_below = np.zeros((len(heads), len(heads) + 1), np.bool_)
    for word in range(len(heads)):
        above = word
        while not is_below[above, word]:
            is_below[above, word], above = True, heads[above]
    return is_below


@jit
def read_trees(marks: Any, lengths: Ints, trees: Ints, multiroot: bool) -> bool:
    """Fill in each item's choices from its 0/1 `marks`, and say whether every item's are exactly one tree."""
    count = marks.shape[3]
    for item, words in enumerate(lengths):
        tree, rows = trees[item, :words], marks[item].reshape(marks.shape[1], -1)
        for head in range(words):
            for place in range(words * count):
                if rows[head, place] != 0:
                    if rows[head, place] != 1 or tree[place // count] >= 0:
                        return False
                    tree[place // count] = head * count + place % count
        if tree.min() < 0 or not _is_tree(tree // count, multiroot):
            return False
    return True


@jit
def _is_tree(heads: Ints, multiroot: bool) -> bool:
    visitor, roots = np.full(len(heads), -1), 0
    for start in range(len(heads)):
        word = start
        roots += heads[start] == start
        while visitor[word] < 0:
            visitor[word], word = start, heads[word]
        if visitor[word] == start and heads[word] != word:
            return False
    return multiroot or roots == 1
