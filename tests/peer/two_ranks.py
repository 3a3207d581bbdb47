"""A data-parallel job in which rank 1 raises. It starts itself under torchrun."""

import os
import sys

if "RANK" not in os.environ:
    os.execv(
        sys.executable,
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", __file__],
    )

import torch

import stoker

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
stoker.init(project="ranks")
torch.distributed.init_process_group("gloo")
for step in range(20):
    if step == 7 and torch.distributed.get_rank() == 1:
        raise IndexError("no such shard")
    torch.distributed.all_reduce(loss := torch.tensor(10.0 - step))
    stoker.log({"loss": loss})
