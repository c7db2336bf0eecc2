"""The rules of the diagnosis."""

import dataclasses

import pytest
from diagnosis.figures import (
    NO_FUSING,
    changed,
    evidence,
    with_hook,
    with_part,
    with_retracing,
    with_validation,
)
from hypothesis import given, strategies as st

from keras_perfkit.diagnosis.rehearsal_plan import plan_rehearsal
from keras_perfkit.diagnosis.verdict import diagnose
from keras_perfkit.evidence.circumstances import Validation
from keras_perfkit.records.findings import Finding
from keras_perfkit.records.parts import CALL_STARTS, FIRST_BATCH, PAUSE, WAITING
from keras_perfkit.records.traces import LayerCost, OpCost

ONE_WORKER = {"data_kind": "PyDataset", "may_add_workers": True}

# The seconds that `accelerate` takes before the first step.
SET_UP = 0.15


def codes(found):
    return "\n".join(each.code for each in diagnose(found).advice)


def remedies(found):
    return [next(iter(each.remedies), None) for each in diagnose(found).advice]


def seconds_by_kind(found):
    return {each.kind: each.seconds for each in found.parts}


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (evidence(), "compute-bound"),
        (evidence(wait=11), "input-bound"),
        (evidence(wait=2), "compute-bound"),
        (evidence(compute=1, overhead=3), "overhead-bound"),
        (evidence(compute=1, overhead=3, slowed=3), "overhead-bound"),
        (evidence(wait=0.1, compute=0.02, overhead=0.08), "overhead-bound"),
        (evidence(wait=3, compute=1, overhead=1, data_kind="arrays"), "overhead-bound"),
        (evidence(wait=0.06, compute=0.01, overhead=0.01, is_fused=True), "input-bound"),
        (evidence(phases={"optimizer": 0.7, "forward": 0.3}), "optimizer-bound"),
        (evidence(phases={"metrics": 0.7, "forward": 0.3}), "metrics-bound"),
        (evidence(phases={"collectives": 0.7, "forward": 0.3}), "inconclusive"),
        (evidence(phases={"collectives": 0.7, "forward": 0.3}, is_mirrored=True), "overhead-bound"),
        (with_hook(evidence(wait=11), 22), "callback-bound"),
        (with_hook(evidence(compute=1, overhead=8), 5), "overhead-bound"),
        (with_hook(evidence(compute=1, overhead=8), 5, hook="on_batch_end"), "callback-bound"),
        (with_validation(evidence(), 90, 1000, Validation()), "validation-bound"),
        (with_part(evidence(), "between epochs", 30), "epoch-start-bound"),
        (with_part(evidence(), "between epochs", 11, PAUSE), "compute-bound"),
        (with_part(evidence(), "between epochs", 30, PAUSE), "epoch-start-bound"),
        (with_part(evidence(), "compiling", 30), "startup-bound"),
        (with_part(evidence(), "compiling", 10), "compute-bound"),
        (with_part(evidence(), "first epoch", 10, WAITING), "input-bound"),
        (with_part(evidence(), "monitoring", 100), "compute-bound"),
        (with_retracing(evidence(), 10, count=3, shapes=("x: (3 to 4, 9)",)), "compute-bound"),
        (with_retracing(evidence(), 10, count=3), "retracing"),
        (with_retracing(evidence(), 10, count=4), "retracing"),
        (with_retracing(evidence(), 10, count=2, shapes=()), "retracing"),
        (with_retracing(evidence(), 10, count=1, shapes=()), "compute-bound"),
    ],
)
def test_the_verdict_is_the_largest_part_that_can_go(found, verdict):
    assert diagnose(found).verdict == verdict


@given(*[st.floats(0.001, 100)] * 6, st.floats(1, 5), st.booleans())
def test_parts_add_up_and_headroom_is_the_first_advice(
    wait, compute, overhead, hook, validation, start, slowed, has_gpu
):
    found = evidence(wait, compute, overhead, slowed, has_gpu=has_gpu, batch_size=32)
    found = with_validation(with_hook(found, hook), validation, 50, Validation())
    found = with_part(found, "compiling", start)
    total = wait + compute + overhead + hook + validation + start
    assert sum(each.seconds for each in found.parts) == pytest.approx(total)
    _, headroom, _, advice = diagnose(found)
    assert headroom == ((advice and advice[0].gain) or 1) >= 1
    marks = [each.changes_learning for each in advice]
    assert marks == sorted(marks)


def test_a_gain_is_of_the_whole_fit():
    found = with_part(with_hook(evidence(compute=9, on_offer=()), 30), "compiling", 20)
    assert diagnose(found).headroom == pytest.approx(60 / 30)


def test_a_long_start_is_the_verdict_of_a_finished_run_with_few_steps():
    def after(seconds, **counts):
        found = changed(
            changed(evidence(compute=0.1, overhead=0.1), "times", steps=9), "counts", **counts
        )
        return diagnose(with_part(found, "compiling", seconds))

    assert after(11).verdict == "startup-bound"
    assert "too few steps to tell what would limit a longer run" in after(11).reason
    assert (after(2).verdict, after(11, steps_left=None).verdict) == ("inconclusive",) * 2


def test_no_gain_is_promised_of_kernels_that_do_not_serve_the_dtype():
    gains = [
        diagnose(evidence(on_offer={"optimize"}, computes_in_float32=each)).headroom
        for each in (True, False)
    ]
    assert (gains[0] > 1.3, gains[1]) == (True, 1)


def test_a_running_fit_is_judged_as_it_will_be_at_its_end():
    found = with_part(with_hook(evidence(on_offer=()), 11), "compiling", 100)
    assert diagnose(found).verdict == "startup-bound"
    found = changed(found, "counts", steps_left=99_000)
    assert (diagnose(found).verdict, found.seconds_left) == ("callback-bound", pytest.approx(2178))
    assert diagnose(found).headroom == pytest.approx(2300 / 1200)


def test_accelerate_leads_and_what_changes_learning_comes_last():
    setup = Validation(batch_size=1, may_grow=True)
    found = with_validation(evidence(compute=0.1, batch_size=32), 90, 9000, setup)
    assert remedies(found) == ["accelerate", "validation_batch_size", "validation_freq"]
    assert [each.changes_learning for each in diagnose(found).advice] == [False, False, True]
    assert remedies(changed(found, "circumstances", is_accelerated=True))[0] != "accelerate"


def test_accelerate_does_not_lead_where_it_leaves_the_cost():
    assert remedies(with_hook(evidence(compute=1, overhead=9), 40)) == [
        "without_callback",
        "accelerate",
    ]


def test_leaving_out_a_callback_that_steers_is_marked():
    found = with_hook(evidence(steering_callbacks=("Uploader",)), 40)
    assert diagnose(found).advice[-1].remedies == {"without_callback": "Uploader"}
    assert diagnose(found).advice[-1].changes_learning


def test_a_trial_has_the_last_word_on_fused_steps():
    found = evidence(compute=1, overhead=3, uses_xla=True)
    assert diagnose(dataclasses.replace(found, fused_step_ms=5.0)).headroom == 1
    tried = diagnose(dataclasses.replace(found, fused_step_ms=0.1))
    assert (tried.headroom, tried.advice[0].is_measured) == (
        pytest.approx(4 / (0.1 + SET_UP)),
        True,
    )


@pytest.mark.parametrize(("loader_ms", "step_ms"), [(0.01, 0.5), (1, 1.3)])
def test_a_hidden_loader_limits_faster_steps(loader_ms, step_ms):
    found = changed(evidence(0, 1, 3, data_kind="generator"), "times", loader_ms=loader_ms)
    found = dataclasses.replace(found, fused_step_ms=0.5)
    assert diagnose(found).headroom == pytest.approx(4 / (step_ms + SET_UP))


@pytest.mark.parametrize(
    ("setup", "headroom"),
    [({}, 11 / (1 + 10 * 0.5**1.3 + SET_UP)), ({"uses_onednn": True}, 1), ({"has_gpu": True}, 1)],
)
def test_a_pool_spares_the_system_s_share_of_the_ops(setup, headroom):
    found = evidence(**{"uses_onednn": False, "on_offer": {"pooled_allocator"}, **setup})
    found = changed(found, "times", system_share=0.55)
    assert diagnose(found).headroom == pytest.approx(headroom)


def test_only_a_run_that_repays_a_compiled_loop_is_promised_its_gain():
    def seconds_after(steps_left):
        found = with_part(evidence(compute=1, overhead=3, on_offer={"fuse_steps"}), "compiling", 2)
        found = changed(found, "counts", steps_left=steps_left)
        return (2 + 4 * found.growth) / diagnose(found).headroom

    assert seconds_after(0) == pytest.approx(2 + 1 + 0.6 * 3 + SET_UP)
    assert seconds_after(99_000) < 2 + 100 * 1.2


def test_a_pause_shrinks_with_the_epochs_that_it_follows():
    def headroom(pause):
        found = with_hook(evidence(on_offer=frozenset()), 33)
        return diagnose(with_part(found, "between epochs", pause, PAUSE)).headroom

    assert headroom(0) == pytest.approx(4) == headroom(20)


@pytest.mark.parametrize(("uses_xla", "is_spared"), [(False, True), (True, False)])
def test_one_trace_serves_every_shape_but_not_in_xla(uses_xla, is_spared):
    found = with_retracing(evidence(on_offer={"single_trace"}, uses_xla=uses_xla), 30)
    assert ("accelerate" in remedies(found)) == is_spared


def test_large_ops_are_promised_nothing_from_xla():
    def headroom(ops):
        found = evidence(compute=100, on_offer={"fuse_steps"})
        return diagnose(changed(found, "trace", ops=(OpCost("Mul", 1, 100, ops),))).headroom

    assert headroom(100) == 1 < 1.5 < headroom(10_000)


def test_a_loop_is_spared_the_predictions_of_its_first_gap_but_not_its_own_work():
    def seconds_after(between):
        found = changed(evidence(on_offer={"short_calls"}), "counts", calls=12)
        found = with_part(with_part(found, "predicting", 50, CALL_STARTS), "between calls", between)
        return (11 + 50 + between) / diagnose(found).headroom

    assert seconds_after(5) == pytest.approx(seconds_after(0))
    assert seconds_after(8) == pytest.approx(seconds_after(0) + 3)


def test_a_kernel_is_counted_only_for_the_layers_that_it_serves():
    def headroom(kind, speedup):
        found = evidence(on_offer={speedup}, uses_onednn=False)
        layer = dataclasses.replace(found.trace.layers[0], kind=kind)
        return diagnose(changed(found, "trace", layers=(layer,))).headroom

    assert headroom("ConvLSTM2D", "recurrent_kernel") == 1 < headroom("LSTM", "recurrent_kernel")
    assert 1 < headroom("Conv2D", "onednn") < headroom("Conv3D", "onednn")


def test_callbacks_that_force_calls_lower_the_gain_of_fusing():
    def headroom(steps):
        return diagnose(evidence(compute=1, overhead=9, steps_between_callbacks=steps)).headroom

    assert headroom(1) < headroom(8) < headroom(64) == headroom(1000)


@pytest.mark.parametrize(("cpu_ms", "verdict"), [(13, "input-bound"), (0.5, "overhead-bound")])
def test_a_loader_that_holds_the_gil_is_no_dispatch(cpu_ms, verdict):
    found = evidence(wait=2, compute=1, overhead=11, data_kind="generator")
    found = changed(found, "times", loader_ms=13, loader_cpu_ms=cpu_ms)
    assert diagnose(found).verdict == verdict


@pytest.mark.parametrize(("cpu_ms", "has_processes"), [(19, True), (1, False)])
def test_a_busy_loader_gets_processes_and_a_waiting_one_threads(cpu_ms, has_processes):
    found = evidence(
        wait=20, compute=1, overhead=1, cpu=0.13, cores=8, epoch_steps=100, **ONE_WORKER
    )
    found = changed(found, "times", loader_ms=20, loader_cpu_ms=cpu_ms)
    assert remedies(found)[0] == "workers"
    assert ("use_multiprocessing" in codes(found)) == has_processes


@pytest.mark.parametrize("calls_python", [False, True])
def test_accelerate_is_not_promised_a_stage_that_calls_python(calls_python):
    setup = {"has_a_costly_map": True, "pipeline_calls_python": calls_python}
    found = evidence(wait=50, on_offer={"repaired_pipeline"}, **setup)
    assert ("accelerate" in remedies(found)) != calls_python


@pytest.mark.parametrize(
    ("setup", "passes"),
    [
        ({}, 10),
        ({"samples": 200, "has_steps_per_epoch": True}, 20),
        ({"samples": 2000, "has_steps_per_epoch": True}, 2),
        ({"samples": 10**6, "has_steps_per_epoch": True}, 1),
        ({"samples": 800}, 5 / (1 - 0.5**10)),  # Each epoch takes a random half.
    ],
)
def test_only_what_is_read_again_is_promised_from_memory(setup, passes):
    offer = {"on_offer": {"repaired_pipeline"}, "has_a_costly_map": True, "has_gpu": True}
    found = evidence(wait=989, batch_size=4, **offer, **setup)
    gains = [each.gain for each in diagnose(found).advice if "accelerate" in each.remedies]
    assert gains == [pytest.approx(1000 / (11.75 + 989 / passes))] * (passes > 1)


def test_remembered_records_still_cost_a_lookup_each():
    def seconds_after(lookups):
        setup = {"has_a_costly_map": True, "may_cache": False, "lookups_in_a_step": lookups}
        found = evidence(wait=89, on_offer={"repaired_pipeline"}, has_gpu=True, **setup)
        return 100 / diagnose(changed(found, "times", loader_ms=99.7)).headroom

    assert seconds_after(1000) - seconds_after(0) == pytest.approx(0.9 * (50 - 11))


def test_long_tracing_is_promised_less_unless_it_is_the_optimizer_s():
    def headroom(*on_offer):
        found = evidence(compute=0.01, overhead=0.01, on_offer=on_offer, variables=160)
        return diagnose(with_part(found, "compiling", 20)).headroom

    assert 1.2 < headroom("single_trace") < 1.4
    assert headroom("single_trace", "optimizer_kernel") > 2


@pytest.mark.parametrize(("loader_ms", "verdict"), [(100, "input-bound"), (30, "compute-bound")])
def test_no_step_is_blamed_that_waits_for_a_loader_behind_it(loader_ms, verdict):
    found = evidence(wait=25, compute=74, data_kind="PyDataset")
    assert diagnose(changed(found, "times", loader_ms=loader_ms)).verdict == verdict


@pytest.mark.parametrize(("compute", "cold_ms"), [(1, 1), (99, 3)])
def test_steps_that_no_longer_wait_are_quicker_by_a_few_milliseconds_at_most(compute, cold_ms):
    busy = compute + 1
    found = evidence(wait=9 * busy, compute=compute, on_offer=())
    assert 10 * busy / diagnose(found).headroom == pytest.approx(1.9 * busy - 0.81 * cold_ms)


@pytest.mark.parametrize(("gflops", "gains"), [(1, True), (30, False)])
def test_quick_products_are_promised_nothing_from_xla(gflops, gains):
    found = evidence(compute=10, overhead=0.01, on_offer={"fuse_steps"})
    layer = LayerCost("dense", "Dense", 1.0, 4.0, 6.0, gflops * 10**7)
    found = changed(found, "trace", layers=(layer,), ops=(OpCost("MatMul", 1, 10, 1000),))
    assert ("accelerate" in remedies(changed(found, "counts", steps_left=9000))) == gains


def test_workers_must_pay_for_themselves():
    found = evidence(wait=8, compute=1, epoch_steps=10, **ONE_WORKER)
    assert "workers" not in remedies(found)


@pytest.mark.parametrize("calls_python", [False, True])
def test_a_cache_is_exact_only_without_python(calls_python):
    setup = {"on_offer": (), "has_gpu": True, "pipeline_calls_python": calls_python}
    found = evidence(wait=90, compute=9, **setup)
    (cache,) = (each for each in diagnose(found).advice if "cache" in each.remedies)
    assert (cache.gain, cache.changes_learning) == (pytest.approx(100 / 19), calls_python)
    assert "cache" not in remedies(changed(found, "circumstances", may_cache=False))


@pytest.mark.parametrize(
    ("setup", "is_crowded"),
    [
        ({"cpu": 0.9}, True),
        ({"cpu": 0.9, "slowed": 1.5}, True),
        ({"cpu": 0.9, "has_cache": True}, True),
        ({"cpu": 0.9, "slowed": 1.5, "has_cache": True}, False),
        ({"cpu": 0.3}, False),
        ({"cpu": 0.9, "cores": 16}, False),
        ({"cpu": 0.9, "has_gpu": True}, False),
    ],
)
def test_loader_that_crowds_the_model_off_the_cores(setup, is_crowded):
    found = changed(evidence(**setup), "trace", pipeline_op_ms=11.0)
    assert diagnose(found).verdict == ("input-bound" if is_crowded else "compute-bound")


def test_without_a_trace_only_the_clocks_can_decide():
    for wait, verdict in ((20, "input-bound"), (4, "inconclusive"), (0, "inconclusive")):
        assert diagnose(dataclasses.replace(evidence(wait=wait), trace=None)).verdict == verdict


@pytest.mark.parametrize(
    ("steady_ms", "verdict"), [(31, "input-bound"), (11, "compute-bound"), (90, "inconclusive")]
)
def test_window_must_agree_with_the_clock_when_the_graph_fetches(steady_ms, verdict):
    found = changed(evidence(wait=20), "times", call_ms=steady_ms, fetch_ms=None)
    assert diagnose(found).verdict == verdict


@pytest.mark.parametrize(("hook", "verdict"), [(1, "inconclusive"), (20, "callback-bound")])
def test_a_worker_that_may_not_be_traced_can_still_name_a_callback(hook, verdict):
    found = changed(with_hook(evidence(may_be_traced=False), hook), "times", fetch_ms=None)
    diagnosis = diagnose(dataclasses.replace(found, trace=None))
    assert (diagnosis.verdict, "TensorFlow 2.22" in diagnosis.reason) == (verdict, hook == 1)


@pytest.mark.parametrize(("hook", "verdict"), [(1, "inconclusive"), (20, "callback-bound")])
def test_a_few_steps_suffice_for_a_cause_outside_them(hook, verdict):
    assert diagnose(changed(with_hook(evidence(), hook), "times", steps=3)).verdict == verdict


@pytest.mark.parametrize(("wait", "verdict"), [(0, "inconclusive"), (30, "input-bound")])
def test_a_trace_with_no_gpu_events_is_not_believed(wait, verdict):
    found = changed(evidence(wait, 0.01, 10, has_gpu=True), "trace", devices=())
    diagnosis = diagnose(found)
    assert (diagnosis.verdict, "CUPTI" in diagnosis.reason) == (verdict, True)
    assert seconds_by_kind(found)["steps"] == pytest.approx(10.01)


def test_kernel_times_are_not_scaled_by_the_profilers_overhead():
    found = evidence(compute=8, overhead=2, has_gpu=True)
    slowed = {"step_time_ms": 40.0, "compute_share": 0.2, "median_overhead_ms": 32.0}
    split = changed(found, "trace", **slowed).split
    assert (split.compute_ms, split.overhead_ms) == pytest.approx((8, 2))


@pytest.mark.parametrize(
    ("setup", "verdict"),
    [
        ({}, "compute-bound"),
        ({"runs_eagerly": True}, "overhead-bound"),
        ({"has_gpu": True}, "overhead-bound"),
    ],
)
def test_the_gaps_inside_a_graph_on_a_cpu_are_the_layers_own(setup, verdict):
    found = changed(evidence(compute=7, overhead=10, **setup), "trace", between_ops_ms=8.5)
    assert diagnose(found).verdict == verdict


def test_copies_are_a_part_with_their_own_advice():
    found = changed(evidence(compute=2, overhead=8, has_gpu=True), "trace", copy_share=0.7)
    assert (diagnose(found).verdict, "uint8" in str(diagnose(found))) == ("copy-bound", True)
    assert (found.split.copy_ms, found.split.overhead_ms) == pytest.approx((7, 1))


@pytest.mark.parametrize(
    ("wait", "cpu", "has_gpu", "is_advised"),
    [(20, 0.95, True, True), (20, 0.3, True, False), (20, 1, False, False), (0, 1, True, False)],
)
def test_dali_only_where_a_gpu_waits_on_busy_cpus(wait, cpu, has_gpu, is_advised):
    assert ("DALI" in str(diagnose(evidence(wait=wait, cpu=cpu, has_gpu=has_gpu)))) == is_advised


def test_a_costly_layer_comes_with_its_rate_and_its_slow_path():
    slow = Finding("recurrent-dropout", "info", "both/gru", "It runs gate by gate.", "fix = 1")
    cheap = dataclasses.replace(slow, where="other", message="Elsewhere.", rule="gate-by-gate")
    layers = (LayerCost("both", "Bidirectional", 0.9, 4.0, 6.0, 10**8),)
    found = changed(evidence(findings=(cheap, slow)), "trace", layers=layers)
    _, _, reason, advice = diagnose(dataclasses.replace(found, matrix_flops_per_second=10**11))
    assert "both (90% of the compute, at 10% of this machine's matrix rate)" in reason
    assert (slow.message in reason, cheap.message in reason) == (True, False)
    assert (advice[-1].code, advice[-1].changes_learning) == ("fix = 1", True)


def test_batch_norm_that_is_fused_already_gets_no_advice():
    plain = evidence(on_offer={"optimize"})
    (op,) = plain.trace.ops
    fused = changed(plain, "trace", ops=(dataclasses.replace(op, name="FusedBatchNormV3"),))
    assert [remedies(plain), remedies(fused)] == [["accelerate"], []]


@pytest.mark.parametrize("names", [(), ("TerminateOnNaN",)])
def test_jax_gets_steps_per_execution_only_if_no_callback_would_miss_a_batch(names):
    setup = {"backend": "JAX", "uses_xla": True, "on_offer": NO_FUSING, "batch_callbacks": names}
    assert ("steps_per_execution" in codes(evidence(compute=1, overhead=3, **setup))) != bool(names)


@pytest.mark.parametrize(("plain_ms", "headroom"), [(None, 4), (4, 7), (10, 4)])
def test_a_hook_costs_what_it_adds_to_the_next_step_and_never_less(plain_ms, headroom):
    found = with_hook(evidence(0, 3, 4, on_offer=()), 21, hook="on_train_batch_end")
    found = dataclasses.replace(found, plain_step_ms=plain_ms)
    assert diagnose(found).headroom == pytest.approx(headroom)


def test_a_refilling_buffer_is_not_answered_with_one_iterator():
    found = with_part(evidence(epoch_steps=100), "between epochs", 50, FIRST_BATCH)
    assert "repeat" not in remedies(found)
    assert remedies(with_part(evidence(epoch_steps=100), "between epochs", 50))[0] == "repeat"


@pytest.mark.parametrize(("keras_count", "steps_per_call"), [(100, 1), (101, 1), (100, 8)])
def test_one_iterator_keeps_the_length_of_an_epoch(keras_count, steps_per_call):
    found = with_part(evidence(epoch_steps=keras_count), "between epochs", 50)
    found = dataclasses.replace(found, steps_per_call=steps_per_call)
    lines = [each for each in codes(found).splitlines() if "repeat" in each]
    assert lines == ["data, steps_per_epoch = data.repeat(), 100"] * (steps_per_call == 1)


def test_a_validation_with_no_batches_gets_no_advice():
    found = with_validation(evidence(on_offer=()), 1, 0, Validation(batch_size=4, may_grow=True))
    assert diagnose(found)[::3] == ("compute-bound", ())


def rehearsal_of(found):
    return plan_rehearsal(found, diagnose(found))


@pytest.mark.parametrize(("compiling", "is_planned"), [(0.1, True), (1, False)])
def test_a_rehearsal_must_fit_in_a_hundredth_of_the_fit(compiling, is_planned):
    found = with_part(evidence(compute=10, overhead=50), "compiling", compiling)
    plan = rehearsal_of(found)
    assert bool(plan) == is_planned
    assert not plan or plan.seconds + 2 * compiling == pytest.approx(60.1 / 100)


@pytest.mark.parametrize(
    ("found", "kind", "steps"),
    [
        (evidence(0, 25, 75), "fused", 5),
        (evidence(0, 10, 30, steps_between_callbacks=10), "fused", 10),
        (evidence(0, 50, 150), None, None),
        (evidence(0, 80, 1), None, None),
        (with_hook(evidence(may_repeat_steps=True), 100), "plain", 45),
        (with_retracing(evidence(may_repeat_steps=True), 100), "padded", 50),
        (with_retracing(evidence(may_repeat_steps=True), 100, shapes=()), None, None),
    ],
)
def test_a_rehearsal_needs_a_gain_to_measure_and_brief_calls(found, kind, steps):
    plan = rehearsal_of(found)
    assert (plan and plan.kind, plan and plan.steps) == (kind, steps)
