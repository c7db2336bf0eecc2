"""Advice on the training data: waits for it, its restart in each epoch, and its way to the GPU."""

from collections.abc import Iterator

from keras_perfkit.diagnosis import thresholds
from keras_perfkit.evidence import loaders
from keras_perfkit.evidence.evidence import Evidence
from keras_perfkit.evidence.forecast import Forecast
from keras_perfkit.records.diagnosis import Advice
from keras_perfkit.records.parts import FIRST_BATCH, PAUSE

_TIMING = "print(kp.data.benchmark(data))  # times the loader alone, while you tune it"
_PROFILING = (
    "import cProfile  # shows where a batch's time goes; run it in place of `fit`\n"
    'cProfile.runctx("{}", globals(), locals(), sort="cumtime")'
)
# A KerasHub task preprocesses after any cache of the user's.
_PREPROCESS_ONCE = (
    "data = data.map(model.preprocess_samples).cache()  # batches; map validation data too\n"
    "preprocessor, model.preprocessor = model.preprocessor, None  # put it back after `fit`"
)
_OTHER_RANDOM_NUMBERS = "A shuffle may then give another order, and random draws other numbers."
_SAME_BATCHES = "Each epoch then has the batches of the first, in the same order."


def for_waiting(evidence: Evidence) -> Iterator[Advice]:
    setup = evidence.circumstances
    if not evidence.split or setup.data_kind == "arrays":
        return
    if setup.data_kind == "tf.data":
        yield from _with_a_cache(evidence)
    elif setup.may_add_workers:
        yield _with_workers(evidence)
    yield _with_a_quicker_loader(evidence)


def for_epoch_starts(evidence: Evidence) -> Iterator[Advice]:
    setup, forecast = evidence.circumstances, Forecast(evidence)
    gaps = ("between epochs", PAUSE)
    if setup.data_kind == "tf.data" and (steps := _batches_in_a_pass(evidence)):
        forecast.scale(0.1, *gaps)
        yield Advice(
            "Read all epochs through one iterator. They keep their length and their callbacks.",
            f"data, steps_per_epoch = data.repeat(), {steps}",
            forecast.gain,
            remedies={"repeat": True},
            side_effect="A shuffle may then give another order.",
        )
    forecast = Forecast(evidence)
    if setup.data_kind == "tf.data":
        forecast.scale(1 / evidence.epochs_by_the_end, FIRST_BATCH)
        title = "Shuffle file names or indices before loading them, or cache before the shuffle."
        yield Advice(title, _TIMING, forecast.gain)
        return
    forecast.scale(0.1, *gaps, FIRST_BATCH)
    if setup.data_kind == "PyDataset":
        title = (
            "Shorten the loader's epoch hooks: shuffle indices, not data, and load nothing anew."
        )
        code = _PROFILING.format("data.on_epoch_end(); data.on_epoch_begin()")
        yield Advice(title, code, forecast.gain)
    elif setup.may_keep_workers:
        title = "Keep the loader's workers from one epoch to the next."
        code = (
            "kept = ('batch_sampler', 'num_workers', 'collate_fn', 'pin_memory',\n"
            "    'worker_init_fn', 'generator', 'prefetch_factor')\n"
            "settings = {name: getattr(data, name) for name in kept}\n"
            "data = type(data)(data.dataset, persistent_workers=True, **settings)"
        )
        remedies = {"persistent_workers": True}
        yield Advice(title, code, forecast.gain, False, remedies, _OTHER_RANDOM_NUMBERS)


def for_copies(evidence: Evidence) -> Iterator[Advice]:
    yield Advice(
        "Send fewer bytes: keep images as uint8 and labels as indices, and convert in the model.",
        "rescale = keras.layers.Rescaling(1 / 255)  # as the model's first layer",
    )
    if evidence.circumstances.data_kind == "DataLoader":
        yield Advice("Copy from pinned memory, which is faster.", "data.pin_memory = True")
    elif evidence.circumstances.data_kind == "tf.data" and evidence.circumstances.is_tensorflow:
        yield Advice(
            "Copy the next batch while this step runs. It must be the pipeline's last stage.",
            'data = data.apply(tf.data.experimental.prefetch_to_device("/GPU:0"))',
        )


def _batches_in_a_pass(evidence: Evidence) -> int | None:
    """As counted, since Keras's figure for a length that it had to find out is one too many."""
    setup, counts = evidence.circumstances, evidence.counts
    steps, rest = divmod(counts.steps, max(counts.epochs, 1))
    is_whole = not rest and (setup.epoch_steps or 0) - steps in (0, 1)
    is_exact = is_whole and not steps % evidence.steps_per_call and not setup.has_steps_per_epoch
    return steps if is_exact else None


def _with_a_cache(evidence: Evidence) -> Iterator[Advice]:
    setup, forecast = evidence.circumstances, Forecast(evidence)
    if not setup.may_cache:
        return
    forecast.load_once(evidence.passes_by_the_end)
    if setup.cache_goes_before or setup.has_steps_per_epoch:
        place = setup.cache_goes_before or "anything that repeats"
        title = f"Load once: put `.cache()` after the loading, and before {place}."
        if setup.has_a_preprocessor:
            title += " Map `model.preprocess_samples` before it, and set `preprocessor` to None."
        if setup.pipeline_calls_python:
            title += " Not if its Python code draws random numbers or never ends."
        yield Advice(title, _TIMING, forecast.gain)
        return
    effect = f"{_SAME_BATCHES} That matters if its Python code shuffles or augments."
    yield Advice(
        "Keep the loaded data for later epochs, in memory or with `.cache(path)` in a file.",
        _PREPROCESS_ONCE if setup.has_a_preprocessor else "data = data.cache()",
        forecast.gain,
        remedies={"cache": True},
        side_effect=effect if setup.pipeline_calls_python else None,
        changes_learning=setup.pipeline_calls_python,
    )


def _with_workers(evidence: Evidence) -> Advice:
    setup, times, split = evidence.circumstances, evidence.times, evidence.split
    assert times
    assert split
    batch_ms = times.loader_ms or split.input_ms
    step_ms = max(split.training_ms - split.input_ms, 0.001)
    # Of a loader that was not timed, only the whole process's use of the cores is known.
    busy_ms = times.loader_cpu_ms or min(times.cpu_share * setup.cores, 1) * batch_ms
    is_busy = busy_ms >= thresholds.BUSY_LOADER_SHARE * batch_ms
    workers = loaders.workers_for(batch_ms / step_ms)
    workers = max(min(workers, setup.cores), 2) if is_busy else workers
    forecast = Forecast(evidence)
    # No number of workers gets the process's work done sooner than all of the cores would.
    pace = 1 if setup.is_tensorflow else loaders.PACE_OF_BUSY_CORES
    on_all_cores = times.cpu_share * split.total_ms / pace
    forecast.load_in(max(batch_ms / workers, on_all_cores))
    effect, has_processes = _OTHER_RANDOM_NUMBERS, is_busy or setup.data_kind == "DataLoader"
    if has_processes:
        starts = loaders.SECONDS_TO_START_A_WORKER * workers * evidence.epochs_by_the_end
        forecast.seconds["between epochs"] += starts
        effect += " The workers are forked, so the loader must not use JAX." * (
            setup.backend == "JAX"
        )
    if setup.data_kind == "DataLoader":
        code = f"data.num_workers, data.prefetch_factor = {workers}, 2"
    else:
        cost_ms = loaders.cost_of_workers_ms(setup)
        forecast.seconds["between epochs"] += cost_ms * forecast.steps / 1000
        code = f"data.workers, data.max_queue_size = {workers}, {max(workers, 10)}"
        code += "\ndata.use_multiprocessing = True  # threads would share the GIL" * is_busy
    title, remedies = "Make several batches at once.", {"workers": workers}
    return Advice(title, code, forecast.gain, False, remedies, effect)


def _with_a_quicker_loader(evidence: Evidence) -> Advice:
    setup, times, forecast = evidence.circumstances, evidence.times, Forecast(evidence)
    if setup.data_kind == "tf.data":
        title = (
            "Make the pipeline quicker: map with `num_parallel_calls`, in TensorFlow's own ops, "
            "and do once what is the same in each epoch."
        )
        if setup.has_a_preprocessor:
            title += " The task's preprocessor is a part of it."
        code = _TIMING
    else:
        title = (
            "Make the loader quicker: read and prepare each sample once, keep the result in "
            "arrays, and leave to each batch only what is random, such as its augmentation."
        )
        code = _PROFILING.format(
            "data[0]" if setup.data_kind == "PyDataset" else "next(iter(data))"
        )
    if setup.has_gpu and times and times.cpu_share >= thresholds.SATURATED_CPU_SHARE:
        title += (
            f" The GPU waits while the CPUs are {times.cpu_share:.0%} busy: NVIDIA DALI can decode "
            "and augment on the GPU."
        )
    forecast.load_once(max(evidence.epochs_by_the_end, 2))
    return Advice(title, code, forecast.gain)
