"""Observers that can wait hear of every execution, in order, and before any other event."""

from hypothesis import given, strategies as st

from keras_perfkit.engine.observer import Execution, Observer, Observers


class Listener(Observer):
    def __init__(self, can_wait):
        self.can_wait, self.heard = can_wait, []

    def execution_ended(self, execution):
        self.heard.append(execution.steps.start)

    def epoch_begins(self, epoch):
        self.heard.append(epoch)


def observers_of(*listeners):
    observers = Observers()
    for each in listeners:
        observers.add(each)
    return observers


def step(number, seconds=0.001, is_warm_up=False):
    return Execution(range(number, number + 1), 1, seconds, is_warm_up)


@given(st.lists(st.sampled_from(["quick", "quick", "slow", "warm-up", "epoch"]), max_size=30))
def test_only_quick_steady_steps_are_told_late(events):
    observers = observers_of(listener := Listener(can_wait=True))
    for number, event in enumerate(events):
        if event == "epoch":
            observers.notify("epoch_begins", number)
        else:
            observers.end_execution(
                step(number, 1 if event == "slow" else 1e-3, event == "warm-up")
            )
        if event != "quick" or events[number - 1 : number] == ["epoch"]:
            assert listener.heard == list(range(number + 1))
    observers.notify("fit_ended", None)
    assert listener.heard == list(range(len(events)))


def test_quick_steps_wait_only_if_all_observers_can():
    def heard_of(*others):
        observers = observers_of(listener := Listener(can_wait=True), *others)
        for number in range(10):
            observers.end_execution(step(number))
        return len(listener.heard)

    assert (heard_of(), heard_of(Listener(can_wait=False))) == (1, 10)
