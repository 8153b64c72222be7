"""Fuzzes the parsers in targets.py with atheris: `python tests/fuzz/run.py SECONDS [TARGET ...]`.

A finding is any exception but a refusal, a crash, a hang or a large allocation. Its input is saved under
build/fuzz/TARGET/, and `python tests/fuzz/run.py 0 TARGET FILE` repeats it.
"""

import logging
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

TESTS = Path(__file__).resolve().parents[1]
OUTPUT = TESTS.parent / "build" / "fuzz"
# libFuzzer counts only touched memory. The second cap is above the largest array that our limits allow.
MOST_RESIDENT_MB, MOST_MAPPED_BYTES, MOST_SECONDS = 2560, 2**33, 10


def fuzz(name, seconds, *inputs):
    with atheris.instrument_imports(include=["viewgrain", "tarfile", "zipfile"]):
        import targets
    logging.disable()
    warnings.simplefilter("ignore")
    corpus = OUTPUT / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=corpus.parent) as folder:
        os.environ["VIEWGRAIN_CACHE"] = f"{folder}/cache"
        target = targets.TARGETS[name]
        for number, seed in enumerate(target.seeds(Path(folder))):
            (corpus / f"seed-{number}").write_bytes(seed)
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MAPPED_BYTES, MOST_MAPPED_BYTES))
        flags = [f"-max_total_time={seconds}", f"-timeout={MOST_SECONDS}", f"-rss_limit_mb={MOST_RESIDENT_MB}"]
        flags += [f"-artifact_prefix={corpus.parent}/", "-print_final_stats=1", "-verbosity=0"]
        atheris.Setup([name, *flags, *(inputs or [str(corpus)])], lambda data: target.is_read(data, Path(folder)))
        atheris.Fuzz()


if __name__ == "__main__":
    sys.path.append(str(TESTS))
    seconds, *names = sys.argv[1:]
    if len(names) == 1 or seconds == "0":
        fuzz(names[0], seconds, *names[1:])
    from targets import TARGETS

    failed = []
    for name in names or TARGETS:  # libFuzzer ends its process.
        print(f"== {name}", flush=True)
        failed += [name] if subprocess.run([sys.executable, __file__, seconds, name]).returncode else []
    sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
