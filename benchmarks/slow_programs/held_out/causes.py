"""Each program's cause, model-labelled by construction: the largest removable part of `fit`."""

INPUT, OVERHEAD, COMPUTE = "input-bound", "overhead-bound", "compute-bound"
OPTIMIZER, METRICS, CALLBACK = "optimizer-bound", "metrics-bound", "callback-bound"
VALIDATION, RETRACING, STARTUP = "validation-bound", "retracing", "startup-bound"
EPOCH_START, SHORT_CALLS = "epoch-start-bound", "short-calls"

# The scripts of `programs/`, with the faults of `faults.py`.
WITH_A_FAULT = {
    "autoencoder": [CALLBACK],
    "bidirectional_lstm": [COMPUTE],
    "feature_space": [INPUT],
    "fine_tuning": [STARTUP],
    "frozen_application": [INPUT],
    "frozen_hub_module": [VALIDATION],
    "gru_forecaster": [INPUT],
    "lookups_in_the_model": [OVERHEAD],
    "q_learning": [SHORT_CALLS],
    "recommender": [INPUT],
    "segmentation": [METRICS],
    "separable_convnet": [COMPUTE],
    "small_convnet": [INPUT],
    "text_transformer": [CALLBACK],
    "vision_transformer": [COMPUTE],
}
# The scripts of `reported/`. Two causes are two names for the same seconds.
REPORTED = {
    "assay_checkpoints": [CALLBACK],
    "box_recall": [METRICS],
    "chain_walk": [SHORT_CALLS],
    "click_tables": [OPTIMIZER],
    "compiled_utterances": [RETRACING],
    "dilated_stack": [COMPUTE],
    "face_triplets": [INPUT],
    "few_shot_topics": [VALIDATION],
    "full_size_scans": [COMPUTE],
    "locally_connected": [STARTUP],
    "padded_molecules": [COMPUTE],
    "pickled_samples": [INPUT],
    "repeated_folds": [RETRACING, SHORT_CALLS],
    "reshuffled_thumbnails": [EPOCH_START],
    "tiny_upscaler": [OVERHEAD],
    "warped_portraits": [INPUT],
    "yielded_fields": [INPUT],
}
CAUSES = WITH_A_FAULT | REPORTED
LOOPS = [name for name, causes in CAUSES.items() if SHORT_CALLS in causes]
