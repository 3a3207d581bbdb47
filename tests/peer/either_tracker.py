"""One script for wandb and for Stoker. It writes what it sees of the run to `NAME.json`."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_TAGS="a,b", WANDB_RUN_GROUP="g", WANDB_NAME="n"
)
wandb = importlib.import_module(sys.argv[1])
seen = {"before": wandb.run is None}
with wandb.init(
    project="p", id="same", job_type="t", notes="why", config=argparse.Namespace(lr=0.1, net={"depth": 2})
) as run:
    wandb.config.width = 8
    wandb.config.update({"lr": 0.2}, allow_val_change=True)
    wandb.config.setdefaults({"lr": 9, "seed": 1})
    wandb.define_metric("loss", summary="min")
    steps = []
    for values, options in [
        ({"loss": 3.0}, {}),
        ({"loss": np.float32(2.5)}, {"commit": False}),
        ({"val": {"acc": torch.tensor(0.5, requires_grad=True)}}, {}),
        ({"loss": torch.tensor([1.0])}, {"step": 5}),
        ({"flag": 1}, {"step": 5}),
        ({"loss": 2.0}, {"step": 8, "commit": True}),
        ({"loss": 1.5}, {}),
    ]:
        wandb.log(values, **options)
        steps.append(run.step)
    wandb.summary["best"] = 7
    Path("out").mkdir(exist_ok=True)
    Path("out/a.txt").write_text("a")
    seen["saved"] = [os.path.relpath(path, run.dir) for path in wandb.save("out/*.txt")]
    histogram = wandb.Histogram([1, 2, 2, 4], num_bins=3)
    seen |= {
        "steps": steps,
        "config": dict(wandb.config),
        "same": wandb.init() is run,
        "bins": [histogram.histogram, histogram.bins],
    }
    seen["labels"] = [run.id, run.project, run.name, run.group, run.job_type, run.notes, run.tags, run.resumed]
    seen["summary"] = [run.summary["best"], run.summary["flag"]]
seen["after"] = wandb.run is None
Path(f"{sys.argv[1]}.json").write_text(json.dumps(seen))
