import os

from support import run_python

FAULTS = """
    import resource, threading
    from keras_perfkit.system.freed_memory import keep_freed_memory

    def use():
        return len([bytearray(2**23) for _ in range(12)])

    def measure():
        use()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        use()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

    keep_freed_memory()
    threading.Thread(target=measure).start()  # As ops run, and with an arena of its own.
"""


def test_freed_blocks_are_used_again_unless_the_user_has_tuned_malloc(monkeypatch):
    for name in [each for each in os.environ if each.startswith(("MALLOC_", "GLIBC_TUNABLES"))]:
        monkeypatch.delenv(name)
    assert int(run_python(FAULTS)) < int(run_python(FAULTS, MALLOC_TRIM_THRESHOLD_="4096")) / 2
