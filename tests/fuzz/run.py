"""Runs each fuzz target for a while under libFuzzer, and fails if any finds something."""

import argparse
import subprocess
import sys

from fuzz import catalog

OUT = catalog.ROOT / "build/fuzz"


def fuzz(name, seconds):
    """The corpus is kept, so a run goes on from where the last one stopped."""
    target, folder = catalog.load(name), OUT / name
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    catalog.write_seeds(name, folder / "corpus")
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    if hasattr(target, "SOURCES"):
        program = [folder / "fuzzer"]
        catalog.compile_target(name, *program, "clang", "-fsanitize=fuzzer")
    else:
        program = [sys.executable, "-m", "fuzz.in_python", name]
    options = [f"-max_total_time={seconds}", "-timeout=20", f"-dict={folder}/words"]
    options += [f"-artifact_prefix={folder}/", "-max_len=2048"]
    with open(folder / "log", "wb") as log:
        done = subprocess.run([*program, *options, folder / "corpus"], stdout=log, stderr=log)
    lines = (folder / "log").read_text(errors="replace").splitlines()
    progress = max((at for at, line in enumerate(lines) if " cov: " in line), default=0)
    shown = lines[progress:] if done.returncode else [lines[progress]]
    print(f"{name}:", "\n".join(shown), flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("targets", nargs="*", help=f"of: {' '.join(catalog.NAMES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(catalog.NAMES):
        parser.error(f"no target {', '.join(unknown)}; there are: {', '.join(catalog.NAMES)}")
    if arguments.seconds < 1:  # To libFuzzer, 0 is for ever.
        parser.error("--seconds must be at least 1")
    names = arguments.targets or catalog.NAMES
    if failed := [name for name in names if not fuzz(name, arguments.seconds)]:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs and logs are in {OUT}")


if __name__ == "__main__":
    main()
