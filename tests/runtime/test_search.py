"""The tuner's search, its plan cache and its ways to end, with stand-ins for a GPU's engines."""

import dataclasses
import signal
import time
from collections import Counter

import pytest

from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._runtime import library

from ..helpers.processes import in_a_new_process


@dataclasses.dataclass
class Engine:
    microseconds: float
    loading: float = 0  # Microseconds that the first launch takes besides.
    fault: str = None
    drift: float = 0
    lucky_once: float = None  # What its first proper timing says instead.


class Runner:
    def __init__(self, engines, elapsed=0):
        self.names, self.engines = list(engines), list(engines.values())
        self.elapsed, self.runs = elapsed, Counter()

    def _run(self, i, microseconds):
        self.elapsed += microseconds / 1e6
        self.runs[self.names[i]] += 1

    def check(self, i):
        self._run(i, first := self.engines[i].microseconds + self.engines[i].loading)
        return first, self.engines[i].fault

    def drift(self, i):
        return self.engines[i].drift

    def time(self, i, launches):
        engine = self.engines[i]
        self._run(i, 2 * launches * engine.microseconds)
        is_first = self.runs[self.names[i]] == 2
        return engine.lucky_once if is_first and engine.lucky_once else engine.microseconds

    def seconds(self):
        return self.elapsed


def search(engines, timed=True, elapsed=0):
    runner = Runner(engines, elapsed)
    ranked, refusals = hooks.search(runner.names, timed, runner)
    return dict(ranked), refusals, runner


def test_the_fastest_wins_despite_a_slow_start_and_a_rivals_luck():
    engines = {
        "p/eng1": Engine(105, lucky_once=90),
        "p/eng2": Engine(100, loading=5000),
        "p/eng3": Engine(400),
    }
    ranked, _, runner = search(engines)
    assert list(ranked.items()) == [("p/eng2", 100), ("p/eng1", 105), ("p/eng3", 400)]
    assert runner.runs["p/eng3"] == 2 < runner.runs["p/eng1"]


def test_a_wrong_engine_is_never_ranked():
    engines = {"p/eng1": Engine(1, fault="gave a wrong result"), "p/eng2": Engine(9)}
    assert search(engines)[:2] == ({"p/eng2": 9}, ["p/eng1: gave a wrong result"])
    assert search({"p/eng1": engines["p/eng1"]})[0] == {}


def test_without_timing_the_first_that_works_wins_however_late():
    engines = {"p/eng1": Engine(1, fault="no"), "p/eng2": Engine(1, drift=0.1)}
    engines |= {"p/eng3": Engine(900), "p/eng4": Engine(1)}
    ranked, _, runner = search(engines, timed=False, elapsed=100)
    assert list(ranked) == ["p/eng3"]
    assert runner.runs == {"p/eng1": 1, "p/eng2": 1, "p/eng3": 1}


def test_the_good_engine_is_reached_behind_any_number_of_hopeless_ones():
    engines = {"p/kernel_a": Engine(100), "p/kernel_b": Engine(50_000), "p/kernel_c": Engine(95)}
    engines |= {f"p/eng{n}_k{k}": Engine(50_000) for n in range(5) for k in range(4)}
    engines |= {"p/eng0_k0+fused": Engine(300), "p/eng9_k0": Engine(200), "p/eng9_k1": Engine(60)}
    ranked, _, runner = search(engines)
    assert list(ranked)[:5] == [
        "p/eng9_k1", "p/kernel_c", "p/kernel_a", "p/eng9_k0", "p/eng0_k0+fused"
    ]  # fmt: skip
    assert [runner.runs[f"p/eng3_k{k}"] for k in range(4)] == [1, 0, 0, 0]


@pytest.mark.parametrize("seconds", [0.001, 0.05, 0.3, 1, 3])
@pytest.mark.parametrize("elapsed", [0, 14, 19.9])
def test_the_search_ends_within_30_seconds(seconds, elapsed):
    engines = {f"p/eng{n}": Engine(1e6 * seconds * (1 + n / 500)) for n in range(60)}
    ranked, _, runner = search(engines, elapsed=elapsed)
    assert next(iter(ranked)) == "p/eng0"
    assert runner.elapsed < 30
    assert len(ranked) == 60 or runner.elapsed > 20


@pytest.mark.parametrize("elapsed", [0, 21])
def test_an_engine_that_drifts_never_runs(elapsed):
    engines = {"p/eng1": Engine(10, drift=0.02), "p/eng2": Engine(12, drift=0.005)}
    ranked, refusals, _ = search(engines | {"p/kernel": Engine(99, drift=0.003)}, True, elapsed)
    assert ranked == {"p/kernel": 99}
    assert refusals[0] == "p/eng1: loses precision over so long a sum"
    assert search(engines)[0] == {}


def still_cached(max_idle, history, keys):
    """The history is words such as "use:a", with a device after a second colon if it is not 0."""

    def step(word):
        verb, key, device, *_ = (*word.split(":"), 0)
        return verb, int(device), key

    words = [*history.split(), *(f"find:{key}" for key in keys.split())]
    found = hooks.replay_on_plan_cache(max_idle, list(map(step, words)))[-len(keys.split()) :]
    return " ".join(key for key, is_there in zip(keys.split(), found, strict=True) if is_there)


def test_idle_plans_are_evicted_least_recently_used_first():
    history = "use:a drop:a use:b drop:b use:c drop:c"
    assert still_cached(2, history, "a b c") == "a b c"
    assert still_cached(2, f"{history} use:d", "a b c d") == "b c d"
    assert still_cached(2, f"{history} find:a use:d", "a b c d") == "a c d"


def test_a_plan_in_use_or_on_another_device_is_never_evicted():
    history = "use:held use:far:1 drop:far:1 use:a drop:a use:b drop:b use:c"
    assert still_cached(0, history, "held far:1 far a b c") == "held far:1 c"


def press_ctrl_c_while_tuning(own_handler, gpus):
    events = []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if own_handler:
        signal.signal(signal.SIGINT, lambda *_: events.append("handled"))
    library.watch_for_interruption()
    try:
        try:
            hooks.interrupt_a_watch(gpus)
        finally:
            time.sleep(0.01)
    except KeyboardInterrupt as interrupt:
        events.append(str(interrupt.__context__))
    return events


@pytest.mark.parametrize(
    ("own_handler", "gpus", "events"),
    [(False, 1, ["tuning was interrupted"]), (True, 1, ["handled"]), (False, 2, ["None"])],
)
def test_ctrl_c_ends_tuning_unless_the_program_handles_it_or_other_gpus_may_wait(
    own_handler, gpus, events
):
    assert in_a_new_process(press_ctrl_c_while_tuning, own_handler, gpus).result == events
