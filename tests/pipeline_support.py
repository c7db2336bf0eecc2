"""Compares the passes over a pipeline with those over its repaired twin."""

import math

import keras
import numpy as np
import tensorflow as tf

from keras_perfkit.repairing.repair import Need, Repairs

ENDLESS = Need(math.inf, math.inf)


def repaired(dataset, need=ENDLESS):
    return Repairs().of(dataset, need)


def kinds_of(result):
    return sorted(type(each).__name__ for each in result.holders) if result else None


def one_pass(dataset, result=None):
    for memo in result.memos if result else ():
        memo.begin_pass()
    elements = []
    try:
        twin = result.for_whole_passes() if result else dataset
        for element in twin if result and result.when_full else twin.take(60):
            leaves = tf.nest.flatten(element, expand_composites=True)
            elements.append([np.asarray(each).tolist() for each in leaves])
    except tf.errors.OpError as error:
        elements.append(type(error))
    return elements


def assert_same_passes(make, between=lambda number: None, passes=3, need=ENDLESS):
    """The user's own pipeline is read before and after, and must be where Keras would leave it."""
    seen = []
    for is_repaired in (False, True):
        keras.utils.set_random_seed(0)
        between(0)
        dataset = make()
        elements = [one_pass(dataset)]
        result = repaired(dataset, need) if is_repaired else None
        twin, spec = result.dataset if result else dataset, tf.type_spec_from_value(dataset)
        assert tf.type_spec_from_value(twin).is_subtype_of(spec)
        for number in range(passes):
            between(number)
            elements.append(one_pass(dataset, result))
        seen.append([*elements, one_pass(dataset)])
    assert seen[1] == seen[0]
    return result
