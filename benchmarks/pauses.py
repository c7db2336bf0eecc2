"""Takes TensorFlow's pause between epochs out of every contender's time.

Freeing a tf.data iterator waits, at random, for up to the length of the epoch. `fuse_steps` avoids
that. Left in, it would flatter us, and bury each difference of a few percent in noise.
"""

import collections
import sys
import threading

import tensorflow as tf


def free_iterators_on_threads():
    make, made = tf.data.Dataset.__iter__, collections.deque()

    def make_and_free_the_unused(dataset):
        for _ in range(len(made)):
            held = made.popleft()
            # One reference is the list's, and one is the argument.
            if sys.getrefcount(held[0]) > 2:
                made.append(held)
            else:
                threading.Thread(target=held.clear).start()
        iterator = make(dataset)
        made.append([iterator])
        return iterator

    tf.data.Dataset.__iter__ = make_and_free_the_unused
