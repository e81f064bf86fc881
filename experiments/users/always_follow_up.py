"""Compares a run of chronos.toml with a script that keeps right records and reads no listing.

python -m experiments.users.always_follow_up --run FOLDER
"""

from collections import Counter
from pathlib import Path

import numpy as np
import tyro

from jaxmem.evaluation.run_folder import RunFolder
from jaxmem.evaluation.scoring import bootstrap_interval
from jaxmem.users.chronos_data import generate_chronos, training_turns
from jaxmem.users.settings import Chronos


def main(run: Path) -> None:
    results, rows = RunFolder(run).read()
    episodes = generate_chronos(Chronos(), results["config"]["seed"], len(rows))
    replies = ([x["messages"][1]["content"] for x in training_turns([e])] for e in episodes)
    script = np.array([not any("KEEP_SILENT" in reply for reply in each) for each in replies])
    gains = np.array([row["score"] for row in rows]) - script
    print(f"the script: {100 * script.mean():.1f}")
    print(f"the run's gain: {100 * gains.mean():.1f}", bootstrap_interval(gains.tolist()))
    print(Counter(row["fault"] for row in rows if "fault" in row))


if __name__ == "__main__":
    tyro.cli(main)
