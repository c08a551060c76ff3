"""The scheduler, driving a stand-in whose cache remembers which tokens led up to each slot."""

import random
from collections import Counter

import pytest

from lowbit.backends.operations import BLOCK_SIZE
from lowbit.engine.scheduler import Request, Scheduler


def next_token(salt, tokens):
    return hash((len(salt), *tokens)) % 3


def answer(request):
    tokens = list(request.tokens)
    while len(tokens) < request.limit:
        tokens.append(next_token(request.salt, tokens))
    return tokens


class Machine:
    """Steps as the batcher does. If `overlaps`, a token is appended only after the next step has run."""

    def __init__(self, scheduler, overlaps=False):
        self.scheduler, self.overlaps = scheduler, overlaps
        self.slots, self.unread, self.computed = {}, {}, 0

    def step(self):
        plan, chosen = self.scheduler.plan(), {}
        holders = Counter(block for request in self.scheduler.running for block in request.blocks)
        assert len(holders) + self.scheduler.ledger.available == self.scheduler.ledger.size
        for request, start, stop, chooses in plan:
            tokens = request.tokens + ([self.unread[request]] if request.is_awaited else [])
            content = hash((len(request.salt), len(tokens) > self.scheduler.switch))
            assert request.is_long == (len(tokens) > self.scheduler.switch)
            for place, token in enumerate(tokens[:stop]):
                block, content = request.blocks[place // BLOCK_SIZE], hash((content, token))
                if place >= start:
                    assert holders[block] == 1
                    self.slots[block, place % BLOCK_SIZE] = content
                assert self.slots[block, place % BLOCK_SIZE] == content
            self.computed += stop - start
            if chooses:
                chosen[request] = next_token(request.salt, tokens)
        self.read()
        self.scheduler.ran(plan)
        self.unread = chosen
        if not self.overlaps:
            self.read()
        return plan

    def read(self):
        for request, token in self.unread.items():
            if not request.is_over:
                self.scheduler.append(request, token)
                if len(request.tokens) == request.limit:
                    self.scheduler.remove(request)
        self.unread = {}

    def finish(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(10_000):
            if not self.scheduler.running and not self.scheduler.waiting:
                return
            self.step()
        pytest.fail("the requests never ended")


@pytest.mark.parametrize("seed", range(12))
def test_random_arrivals_and_cancellations_lose_no_request_and_no_block(seed):
    chance = random.Random(seed)
    sizes = map(chance.choice, ([6, 9, 30], [3, 8], [20, 150]))
    scheduler = Scheduler(*sizes, reuses_prefixes=seed % 4 > 0, switch=128 * (seed % 2))
    machine, stems, expected = Machine(scheduler, seed % 3 > 0), [chance.choices(range(3), k=200) for _ in "ab"], {}
    while len(expected) < 20:
        if chance.random() < 0.15:
            tokens = chance.choice(stems)[: chance.choice([1, 63, 64, 65, 128, 200])]
            tokens += chance.choices(range(3), k=chance.choice([0, 0, 9]))
            limit = len(tokens) + chance.choice([1, 2, 70, 170])
            request = Request(tokens=tokens, limit=limit, salt=chance.choice([b"", b"", b"image"]))
            expected[request] = answer(request)
            scheduler.add(request)
        if chance.random() < 0.03 and (present := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(victim := chance.choice(present))
            expected[victim] = list(victim.tokens)
        machine.step()
    machine.finish()
    assert all(request.tokens == tokens for request, tokens in expected.items())
    assert scheduler.ledger.available == scheduler.ledger.size


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_full_cache_sends_the_youngest_back_to_be_recomputed(overlaps):
    scheduler, requests = Scheduler(5, 8, 256), [Request(tokens=[token] * 10, limit=300) for token in range(3)]
    expected = list(map(answer, requests))
    Machine(scheduler, overlaps).finish(*requests)
    assert scheduler.preemptions >= 2 and [request.tokens for request in requests] == expected


def test_a_long_prompt_is_cut_up_and_does_not_hold_back_decoding():
    machine = Machine(Scheduler(40, 8, 100))
    machine.scheduler.add(short := Request(tokens=[1, 2], limit=50))
    machine.step()
    machine.scheduler.add(long := Request(tokens=[0] * 250, limit=260))
    plans = [[(work.request, work.stop - work.start) for work in machine.step()] for _ in range(4)]
    assert plans == [[(short, 1), (long, count)] for count in (100, 100, 50, 1)]


@pytest.mark.parametrize(("salt", "reuses", "reused"), [(b"a", True, 192), (b"b", True, 0), (b"a", False, 0)])
def test_a_second_turn_reuses_the_first_and_its_answer(salt, reuses, reused):
    machine, first = Machine(Scheduler(40, 8, 100, reuses)), Request(tokens=[1] * 150, limit=200, salt=b"a")
    machine.finish(first)
    machine.computed, second = 0, Request(tokens=[*first.tokens, 2], limit=202, salt=salt)
    machine.finish(second)
    assert (second.reused, machine.computed) == (reused, 201 - reused)


def test_the_prefix_that_was_used_longest_ago_is_forgotten_first():
    machine = Machine(Scheduler(5, 8, 256))
    requests = [Request(tokens=[token] * 129, limit=130) for token in (0, 1, 0, 2, 0, 1)]
    for request in requests:
        machine.finish(request)
    assert [request.reused for request in requests] == [0, 0, 128, 0, 128, 0]
