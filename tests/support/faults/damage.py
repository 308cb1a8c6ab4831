"""Makes damaged copies of valid documents, by changing their values or their bytes."""

import copy
from pathlib import Path

from tests.support.faults.trial_size import sized
from tests.support.mirror import CHECKOUT

RELEASED = CHECKOUT / "tests/state/format-1"
SEEDS = Path(__file__).with_name("seeds")
SPECS = [RELEASED / "train.yaml", *sorted(SEEDS.glob("*.yaml")), CHECKOUT / "examples/own-hosts/own-hosts.yaml"]
ODD = {
    str: ["", " ", "x", "X" * 300, "é😀", "a\nb", "\0", "~nobody-here", "$A", "%s{0}",
          "-1", "1.5", "0", "a:b:c", "a/b", "80\n", "²", "[", "s3://", "*"],
    int: [0, -1, 1, 7, 2**31, 10**30],
    float: [0.0, -1.5, 80.0, 1e-9, 1e308],
    bool: [True, False],
    list: [[], [[]], [None], ["x"], [1, 2]],
    dict: [{}, {"x": None}, {"x": "y"}, {"x": {}}],
    type(None): [None],
}  # fmt: skip
SPLINTERS = [b"\t", b"\r", b"\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"&a ", b"*a", b"<<: ", b"---\n", b"\\ud800", b"${"]
SPLINTERS += [bytes([mark]) for mark in b"[]{}:,'\"#|>!%?-=.0 "]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def reshaped(tree, rng):
    """Mostly with values of the right type, which get past the reader and into what uses them."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice((1, 1, 2, 3))):
        parent, key = rng.choice(list(slots(tree)))
        kind, roll = type(parent[key]), rng.random()
        if roll < 0.15:
            del parent[key]
        elif roll < 0.2 and isinstance(parent, list):
            parent.append(copy.deepcopy(parent[key]))
        elif roll < 0.25 and isinstance(parent, dict):
            parent[rng.choice(ODD[str])] = parent.pop(key)
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD[kind if roll < 0.75 else rng.choice(list(ODD))]))
    return tree


def splintered(content, rng):
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice([b"", *SPLINTERS]) + content[at + rng.choice((0, 0, 1, 5, 5, 10**6)) :]
    return content


def swept(tree):
    """The tree with each value in turn missing, and then of the same type but odd. It is changed in place."""
    for parent, key in list(slots(tree)):
        whole = parent.copy()
        for odd in (..., *ODD[type(parent[key])]):
            if odd is ...:
                del parent[key]
            else:
                parent[key] = odd
            yield tree
            parent.clear()
            parent.update(whole) if isinstance(parent, dict) else parent.extend(whole)


def damaged(seeds, dump, count, rng):
    """Yields a seed's number, its damaged bytes, and whether only values were changed."""
    for number, seed in enumerate(sized((), seeds)):
        yield from ((number, dump(tree).encode(), True) for tree in swept(seed))
    for number in rng.choices(range(len(seeds)), k=count):
        if rng.random() < 0.85:
            yield number, dump(reshaped(seeds[number], rng)).encode(), True
        else:
            yield number, splintered(dump(seeds[number]).encode(), rng), False
