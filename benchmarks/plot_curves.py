"""Draws the files that `optimizers.py --curves` and `time_to_loss.py --curves` keep. Needs Matplotlib.

python benchmarks/plot_curves.py OPTIMIZERS.json TIME_TO_LOSS.json docs/optimizers.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

WINDOW = 25
AIM = 1.76


def draw(axes, runs, by_seconds, title):
    for name, seeds in runs.items():
        losses = np.convolve(np.mean([run["train"] for run in seeds], 0), np.ones(WINDOW) / WINDOW, "valid")
        x = np.mean([run["seconds"] for run in seeds], 0) if by_seconds else np.arange(1, len(seeds[0]["train"]) + 1)
        (line,) = axes.plot(x[WINDOW // 2 : -(WINDOW // 2)], losses, linewidth=1.1, label=name.partition(":")[0])
        end = np.mean([run.get("reached_s", x[-1]) for run in seeds])
        axes.plot(end, np.mean([run["loss"] for run in seeds]), "o", color=line.get_color())
    axes.axhline(AIM, color="grey", linestyle=":", linewidth=1)
    axes.set(title=title, xlabel="seconds" if by_seconds else "steps", ylim=(1.4, 2.6), xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


if __name__ == "__main__":
    optimizers, whole = (json.loads(Path(file).read_text()) for file in sys.argv[1:3])
    figure, panels = plt.subplots(1, 3, figsize=(13, 3.8), sharey=True, layout="constrained")
    draw(panels[0], optimizers, False, "tiny, by steps")
    draw(panels[1], optimizers, True, "tiny, by seconds of steps on one core")
    draw(panels[2], whole, True, "From launch, on two cores")
    panels[0].set_ylabel("training loss (line), held-out loss (dot)")
    figure.savefig(sys.argv[3], dpi=100)
