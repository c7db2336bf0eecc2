"""Scores `PerfMonitor` on the programs of `slow_programs/`, and prints Markdown.

Each program runs under the monitor, and then thrice without it but with its first advice's code.
Every run is a first run: it has an empty cache folder. Run it on an idle machine.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GAIN_TOLERANCE, LOSS_TOLERANCE = 0.25, 0.02
# What is left after a large gain is a second or two, which one pause of the machine can double.
FOLLOWED_RUNS = 3
HEADER = ["program", "real cause", "verdict", "right", "fit", "predicted gain", "real gain", "note"]


def labels(options):
    return importlib.import_module(f"slow_programs.{options.programs}.causes")


def script_of(name, options) -> Path:
    if options.planted:
        return HERE / "planted.py"
    is_reported = name in labels(options).REPORTED
    folder = f"slow_programs/{options.programs}/reported" if is_reported else "programs"
    return HERE / folder / f"{name}.py"


def run(name, way, flag, options) -> dict:
    """The figures of one fresh process, or its `error`."""
    log = options.out.parent / f"{name}.{way}.log"
    launch = [sys.executable, HERE / "slow_programs/launch.py", options.programs]
    with tempfile.TemporaryDirectory() as folder:
        cache, figures = Path(folder, "cache"), Path(folder, "figures.json")
        cache.mkdir()
        process = subprocess.Popen(
            [*launch, script_of(name, options), figures, flag],
            cwd=options.data,
            env={
                **os.environ,
                "KERAS_BACKEND": "tensorflow",
                "XDG_CACHE_HOME": str(cache),
                "PLANTED": name,
            },
            # Not a file, where a busy disk would hold up the progress bar and so the `fit`.
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            log.write_bytes(process.communicate(timeout=options.timeout)[0])
        except subprocess.TimeoutExpired as timeout:
            log.write_bytes(timeout.output or b"")
            return {"error": f"stopped after {options.timeout:.0f} s"}
        finally:
            if process.poll() is None:
                # The whole group, so that no worker of its own slows the next program.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode or not figures.exists():
            return {"error": f"exit status {process.returncode}, see {log.name}"}
        return json.loads(figures.read_text())


def losses_differ(before, after) -> bool:
    """A loss that only one run has differs, and so does one that is not a number."""
    return not all(
        abs(after.get(name, math.nan) - loss) <= LOSS_TOLERANCE * abs(loss)
        for name, loss in before.items()
    )


def score(name, causes, options) -> dict:
    with tempfile.TemporaryDirectory() as log_dir:
        monitored = run(name, "monitored", f"--monitor={log_dir}", options)
        if reports := list(Path(log_dir).rglob("report.json")):
            newest = max(reports, key=os.path.getmtime)
            shutil.copy(newest, options.out.parent / f"{name}.report.json")
    advice = monitored.get("advice") or {}
    result = {"program": name, "causes": causes, "monitored": monitored}
    result["is_right"] = monitored.get("verdict") in causes
    result["predicted_gain"] = advice.get("gain") if advice.get("remedies") else None
    if result["predicted_gain"] is None:
        return result
    flag = f"--follow={advice['code']}"
    result["followed"] = runs = [run(name, "followed", flag, options) for _ in range(FOLLOWED_RUNS)]
    if any("error" in each for each in runs):
        return result | {"has_failed": True}
    before = monitored["seconds"] - monitored["monitoring"]
    gains = [before / (each["seconds"] + each["advice_seconds"]) for each in runs]
    real_gain = statistics.median(gains)
    has_changed = any(losses_differ(monitored["losses"], each["losses"]) for each in runs)
    return result | {
        "real_gain": real_gain,
        "real_gains": gains,
        "is_close": is_close(advice["gain"], real_gain),
        "is_close_to_the_first": is_close(advice["gain"], gains[0]),
        "has_slowed": real_gain < 1,
        "has_changed": has_changed,
        "has_changed_unmarked": has_changed and not advice["is_marked"],
    }


def is_close(predicted, real) -> bool:
    return abs(predicted / real - 1) <= GAIN_TOLERANCE


def note(result) -> str:
    for way, runs in ("monitored", [result["monitored"]]), ("followed", result.get("followed", [])):
        if errors := [each["error"] for each in runs if "error" in each]:
            return f"{way} run failed: {errors[0]}"
    if result["predicted_gain"] is None:
        return "no line with a gain"
    notes = ["close" if result["is_close"] else "off"]
    if result["has_slowed"]:
        notes.append("slowed")
    if result["has_changed"]:
        notes.append(f"loss changed ({'un' if result['has_changed_unmarked'] else ''}marked)")
    return ", ".join(notes)


def row(result) -> list[str]:
    monitored, predicted, real = map(result.get, ("monitored", "predicted_gain", "real_gains"))
    return [
        result["program"].replace("_", " "),
        " or ".join(result["causes"]),
        monitored.get("verdict", ""),
        "yes" if result["is_right"] else "**no**",
        f"{monitored['seconds']:.1f} s" if "seconds" in monitored else "",
        f"{predicted:.2f}x" if predicted else "",
        f"{result['real_gain']:.2f}x ({min(real):.2f} to {max(real):.2f})" if real else "",
        note(result),
    ]


def print_row(cells) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_totals(results) -> None:
    def count(key) -> int:
        return sum(each.get(key, False) for each in results)

    def share(part, whole) -> str:
        return f"{part} of {whole}" + (f" ({part / whole:.0%})" if whole else "")

    with_gain = sum(each["predicted_gain"] is not None for each in results)
    crashed = sum("error" in each["monitored"] for each in results)
    print(
        "",
        f"- The verdict is the real cause: {share(count('is_right'), len(results))}",
        f"- The predicted gain is within {GAIN_TOLERANCE:.0%} of the real one: "
        + share(count("is_close"), with_gain),
        f"- Likewise of the first run's alone: {share(count('is_close_to_the_first'), with_gain)}",
        f"- The first advice has no gain, or takes an edit: {len(results) - with_gain - crashed}",
        f"- The advice slowed the program: {count('has_slowed')}",
        f"- The advice failed to run: {count('has_failed')}",
        f"- The advice changed the result unmarked: {count('has_changed_unmarked')}",
        f"- The monitored run failed, which counts as a wrong verdict: {crashed}",
        sep="\n",
        flush=True,
    )


def programs(options) -> dict:
    if not options.planted:
        causes = labels(options).CAUSES
        return {name: causes[name] for name in options.only or causes}
    import planted

    return {fit.__name__: [cause] for cause, fits in planted.CAUSES.items() for fit in fits}


def main(arguments=()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", choices=("held_out", "tuning_a", "tuning_b", "tuning_c"), default="held_out"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--data", type=Path, default=Path("build/yardstick"))
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/verdicts/figures.jsonl"),
        help="gets a line for each program; the reports and logs are kept beside it",
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each process")
    parser.add_argument("--planted", action="store_true", help="run those of `planted.py`")
    options = parser.parse_args(arguments)
    options.data, options.out = options.data.resolve(), options.out.resolve()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    if not (options.data / "customers.npz").exists():
        command = [sys.executable, HERE / "program_data.py", options.data]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    results = []
    for name, causes in programs(options).items():
        results.append(result := score(name, causes, options))
        with options.out.open("a") as lines:
            print(json.dumps(result), file=lines)
        print_row(row(result))
    print_totals(results)


if __name__ == "__main__":
    main(sys.argv[1:])
