import threading

import pytest
import tensorflow as tf
from support import assert_same_weights, dataset, tiny_model

import keras_perfkit as kp


@pytest.fixture
def freed_on(monkeypatch):
    """The thread on which each iterator is freed. Asking for it waits for those threads."""
    threads, kind = [], type(iter(tf.data.Dataset.range(1)))
    eager_tensor = type(tf.constant(0))  # Tracing makes symbolic iterators too.

    def note(iterator):
        if isinstance(iterator._iterator_resource, eager_tensor):
            threads.append(threading.current_thread())

    def result():
        for thread in threading.enumerate():
            if thread.name.startswith("keras_perfkit frees"):
                thread.join()
        return threads

    monkeypatch.setattr(kind, "__del__", note, raising=False)
    return result


def through_python(data):
    def same(*batch):
        copies = tf.numpy_function(lambda *parts: parts, batch, [tf.float32] * 2)
        return tuple(map(tf.ensure_shape, copies, (part.shape for part in batch)))

    return data.map(same)


READINGS = {"stacked": lambda data: data.map(lambda x, y: (x + 1, y)), "fetched": through_python}


@pytest.mark.parametrize("reading", READINGS)
def test_a_fused_fit_leaves_its_old_iterators_to_other_threads(reading, freed_on):
    model = kp.fuse_steps(tiny_model(), 4, jit_compile=False)
    model.fit(READINGS[reading](dataset(40).cache()), epochs=4, verbose=0)
    assert len(freed_on()) >= 4
    assert threading.current_thread() not in freed_on()


@pytest.mark.parametrize("reading", READINGS)
def test_the_lock_of_a_cache_file_is_gone_before_the_next_epoch(reading, freed_on, tmp_path):
    plain, fused = tiny_model(), kp.fuse_steps(tiny_model(), 4, jit_compile=False)
    for name, model in (("plain", plain), ("fused", fused)):
        unfinished = dataset(40).cache(str(tmp_path / name)).take(6)
        model.fit(READINGS[reading](unfinished), epochs=3, verbose=0)
    assert_same_weights(fused, plain, 1e-5)
    assert set(freed_on()) == {threading.current_thread()}


def test_a_generator_is_closed_on_the_thread_of_the_fit(freed_on):
    batches = dataset(40)
    listed = list(batches.as_numpy_iterator())
    data = tf.data.Dataset.from_generator(lambda: listed, output_signature=batches.element_spec)
    kp.fuse_steps(tiny_model(), 4, jit_compile=False).fit(data.take(6), epochs=3, verbose=0)
    assert set(freed_on()) == {threading.current_thread()}
