"""Each program's cause, model-labelled by construction: the largest removable part of `fit`."""

INPUT, OVERHEAD, COMPUTE = "input-bound", "overhead-bound", "compute-bound"
OPTIMIZER, METRICS, CALLBACK = "optimizer-bound", "metrics-bound", "callback-bound"
VALIDATION, RETRACING, STARTUP = "validation-bound", "retracing", "startup-bound"
EPOCH_START, SHORT_CALLS = "epoch-start-bound", "short-calls"

# The scripts of `programs/`, each with the fault that `faults.py` adds. Where there are two causes,
# they name the same seconds.
WITH_A_FAULT = {
    "autoencoder": [COMPUTE],
    "bidirectional_lstm": [INPUT],
    "feature_space": [OVERHEAD],
    "fine_tuning": [CALLBACK],
    "frozen_application": [COMPUTE],
    "frozen_hub_module": [INPUT],
    "gru_forecaster": [VALIDATION],
    "lookups_in_the_model": [STARTUP],
    "q_learning": [RETRACING, SHORT_CALLS],
    "recommender": [EPOCH_START],
    "segmentation": [INPUT],
    "separable_convnet": [INPUT],
    "small_convnet": [CALLBACK],
    "text_transformer": [COMPUTE],
    "vision_transformer": [OPTIMIZER],
}
# The scripts of `reported/`.
REPORTED = {
    "anchor_targets": [INPUT],
    "beam_search": [METRICS],
    "dropout_everywhere": [COMPUTE],
    "grouped_convolutions": [COMPUTE],
    "growing_log": [CALLBACK],
    "lookahead": [STARTUP],
    "mirrored_replicas": [OVERHEAD],
    "point_by_point": [SHORT_CALLS],
    "product_classes": [OVERHEAD],
    "radiographs": [INPUT],
    "recurrent_dropout": [COMPUTE],
    "reopened_stream": [EPOCH_START],
    "single_examples": [INPUT],
    "stateful_series": [SHORT_CALLS],
    "text_lines": [INPUT],
    "uneven_documents": [RETRACING],
    "validation_files": [VALIDATION],
}
CAUSES = WITH_A_FAULT | REPORTED
LOOPS = [name for name, causes in CAUSES.items() if SHORT_CALLS in causes]
