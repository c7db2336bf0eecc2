"""Reads from a running `fit` what a diagnosis must know of its set-up."""

import dataclasses

import keras

from keras_perfkit import backends
from keras_perfkit.auditing.data_rules import draws_anew
from keras_perfkit.auditing.model_rules import runs_eagerly
from keras_perfkit.data.stages import stages_of
from keras_perfkit.engine.batch_demands import demands_of
from keras_perfkit.engine.run import Run
from keras_perfkit.engine.session import sessions_of
from keras_perfkit.evidence.circumstances import Circumstances
from keras_perfkit.internals.keras_hub_tasks import has_a_preprocessor
from keras_perfkit.internals.keras_loops import array_batch_size
from keras_perfkit.internals.keras_models import all_layers
from keras_perfkit.internals.tf_runtime import onednn_is_on
from keras_perfkit.messages.checks import runs_on_tensorflow
from keras_perfkit.monitoring import pipelines
from keras_perfkit.monitoring.steering import steering_callbacks
from keras_perfkit.records.findings import Findings
from keras_perfkit.remembering.prospects import may_have_a_frozen_part
from keras_perfkit.speedups import ACCELERATE, catalog, settings_in_force
from keras_perfkit.system import cpu


def circumstances_of(run: Run, findings: Findings | None) -> Circumstances:
    model, backend, stages = run.model, backends.current(), stages_of(run.data)
    demands = demands_of(run.callbacks, run.epoch_iterator.num_batches)
    in_use = run.speedups | settings_in_force(model).keys()
    unused = (each for each in catalog().values() if each.id not in in_use)
    on_offer = frozenset(each.id for each in unused if not each.why_not(model))
    may_remember = "remembered_features" in on_offer and not any(map(draws_anew, stages))
    workers = pipelines.workers_of(run.data)
    layers = (each for each in all_layers(model) if not isinstance(each, keras.Model))
    dtypes = [each.compute_dtype for each in layers if each.weights]
    kind, calls_python = pipelines.kind_of(run.data), any(each.calls_python for each in stages)
    loads_in_python = calls_python or kind not in ("arrays", "tf.data")
    caches = [each for each in stages if each.kind == "cache"]
    remembered = pipelines.remembered_maps(stages)
    after_a_cache = (each.where for each in stages if each.kind in pipelines.AFTER_A_CACHE)
    found = Circumstances(
        backend=backend.title,
        data_kind=kind,
        has_cache=bool(caches),
        loads_before_a_cache=pipelines.loads_before_a_cache(stages),
        maps_after_a_cache=any(s.ops for each in caches for s in each.downstream()),
        may_cache=pipelines.would_gain_from_a_cache(stages),
        cache_goes_before=next(after_a_cache, None),
        may_add_workers=workers == 0,
        may_keep_workers=bool(workers) and not getattr(run.data, "persistent_workers", True),
        pipeline_calls_python=calls_python,
        has_a_preprocessor=has_a_preprocessor(model),
        has_a_costly_map=bool(remembered),
        lookups_in_a_step=pipelines.lookups_in_a_step(remembered),
        samples=pipelines.samples_to_draw_from(stages),
        variables=len(model.trainable_variables),
        computes_in_float32=2 * dtypes.count("float32") >= len(dtypes),
        has_a_frozen_part=may_remember and may_have_a_frozen_part(model, "train"),
        batch_size=array_batch_size(run.epoch_iterator) or pipelines.last_batch_size(stages),
        is_accelerated=ACCELERATE in sessions_of(model),
        on_offer=on_offer,
        may_be_traced=not backend.why_not_to_trace(),
        uses_xla=bool(model.jit_compile),
        runs_eagerly=runs_eagerly(model),
        epoch_steps=run.epoch_iterator.num_batches,
        has_steps_per_epoch=bool(run.epoch_iterator.steps_per_epoch),
        has_gpu=bool(backend.gpu_names()),
        cores=cpu.usable_cores(),
        findings=tuple(findings or ()),
        steering_callbacks=steering_callbacks(run.plain_callbacks, model, loads_in_python),
        batch_callbacks=demands.acting,
        unknown_callbacks=demands.unknown,
        steps_between_callbacks=demands.steps_between,
    )
    return _with_tensorflows(found, run) if runs_on_tensorflow() else found


def _with_tensorflows(found: Circumstances, run: Run) -> Circumstances:
    import tensorflow as tf

    from keras_perfkit.engine.keras_function import KerasFunction
    from keras_perfkit.fusion.runner import FusedRunner
    from keras_perfkit.fusion.xla_fitness import convolves_on_cpu, shapes_may_vary

    model, runner = run.model, getattr(run, "program", None) and run.program.runner
    found = dataclasses.replace(found, convolves_on_cpu=convolves_on_cpu(model))
    # Under XLA, `tf.random` has no stream whose place `fuse_steps` would have to keep.
    function = KerasFunction(model, "train", model.train_function)
    is_seeded = found.may_fuse and not model.jit_compile and function.draws_from_a_seeded_stream()
    return dataclasses.replace(
        found,
        is_fused=isinstance(runner, FusedRunner) and not runner.experience.why_only_keras,
        uses_onednn=onednn_is_on(),
        is_mirrored=model.distribute_strategy.num_replicas_in_sync > 1 and run.worker is None,
        runs_eagerly=found.runs_eagerly or tf.config.functions_run_eagerly(),
        draws_seeded_numbers=is_seeded,
        may_repeat_steps="fuse_steps" in found.on_offer and not run.transforms,
        shapes_may_vary=shapes_may_vary(run.batch_spec),
    )
