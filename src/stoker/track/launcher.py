"""What the launcher says about this process: its rank, and what it shares with the others of its job."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_RANK_VARIABLES = (  # rank, world size and local rank. torchrun under srun sets both, and its own count
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_NAME_A_JOB = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_KVSNAME",
)
_COUNT_RESTARTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
_DIFFERS_BY_RANK = re.compile(r"--?(?:local|node|machine|global)?[_-]?(?:rank|process[_-]id)\b")


class Launch(NamedTuple):
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    job: str = ""  # empty for a process that stands alone
    launch: str = ""  # restarts, a slash, and what else tells one start of the job from another

    def follows(self, other: str) -> bool:
        """Whether this is a restart of the launch that `other` names."""
        return self.launch.partition("/")[0] > other.partition("/")[0]


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:8]


def _jax_process() -> tuple[int, int, str] | None:
    """Only if the script has set up JAX's distributed runtime. Asking must not start a backend."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or getattr(state, "client", None) is None:
        return None
    return state.process_id, state.num_processes, str(state.coordinator_address)


def _shared_arguments(command: Sequence[str]) -> list[str]:
    pairs = zip(["", *command], command, strict=False)
    own = (_DIFFERS_BY_RANK.match(argument) or _DIFFERS_BY_RANK.fullmatch(before) for before, argument in pairs)
    return [argument for argument, differs in zip(command, own, strict=True) if not differs]


def detect(command: Sequence[str], *distinctions: object) -> Launch:
    """`distinctions` tell runs of one command apart, such as the folds that a script trains in turn."""
    counted = ([_number(name) for name in names] for names in _RANK_VARIABLES)
    rank, world, local = next((found for found in counted if found[0] is not None and (found[1] or 0) > 1), (0, 1, 0))
    names = [os.environ.get(name) for name in _NAME_A_JOB]
    if jax := _jax_process():
        (rank, world), local = jax[:2], local if (world or 1) > 1 else None
        names, command = [jax[2]], command[:1]  # the process's number is often a bare argument
    if (agent_file := os.environ.get("TORCHELASTIC_ERROR_FILE")) and _number("LOCAL_WORLD_SIZE") == world:
        names.append(str(Path(agent_file).parent.parent.parent))  # new for each torchrun, but only within one host
    slurm, what = os.environ.get("SLURM_JOB_ID"), _digest(_shared_arguments(command), distinctions)
    if not slurm and world == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return Launch()
    restarts = ".".join(f"{_number(name) or 0:04d}" for name in _COUNT_RESTARTS)
    job = f"slurm-{slurm}-{what[:4]}" if slurm else _digest(names, world, what)
    launch = f"{restarts}/{_digest(os.environ.get('SLURM_STEP_ID'), names, world)}"
    return Launch(rank or 0, world or 1, rank or 0 if local is None else local, job, launch)
