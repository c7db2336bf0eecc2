"""What the monitor reads off a pipeline, to forecast what remembering it would gain."""

import pytest
import tensorflow as tf

from keras_perfkit.data.stages import read_stages
from keras_perfkit.monitoring import pipelines

Dataset = tf.data.Dataset


def hashed(texts):
    return tf.strings.to_hash_bucket_fast(texts, 9)


@pytest.mark.parametrize(
    ("change", "samples"),
    [
        (lambda d: d.shuffle(9).batch(4), None),
        (lambda d: d.repeat().batch(4), 40),
        (lambda d: d.batch(4).repeat(), 40),
        (lambda d: d.take(12).repeat().batch(4), 12),
        (lambda d: d.batch(4).take(2), None),
        (lambda d: d.shuffle(9).batch(4).take(2), 40),
        (lambda d: d.shuffle(9, reshuffle_each_iteration=False).batch(4).take(2), None),
        (lambda d: d.repeat().filter(lambda x: x > 3).batch(4), None),
    ],
)
def test_the_samples_that_epochs_draw_from(change, samples):
    assert pipelines.samples_to_draw_from(read_stages(change(Dataset.range(40)))) == samples


@pytest.mark.parametrize(
    ("change", "lookups"),
    [
        (lambda d: d.map(hashed).batch(4), 4),
        (lambda d: d.batch(4).map(hashed), 1),
        (lambda d: d.map(hashed).cache().batch(4), 0),
        (lambda d: d.map(hashed).flat_map(Dataset.range).batch(4), 0),
        (lambda d: d.batch(4).map(lambda x: hashed(tf.strings.split(x))), 0),
    ],
)
def test_only_a_map_that_a_twin_would_remember_counts(change, lookups):
    stages = read_stages(change(tf.data.TextLineDataset("unread")))
    maps = pipelines.remembered_maps(stages)
    assert (pipelines.lookups_in_a_step(maps), bool(maps)) == (lookups, bool(lookups))
