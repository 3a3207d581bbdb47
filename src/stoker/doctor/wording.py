"""For each way to die: what happened, and what to do next."""

HAPPENED = {
    "device-oom": "ran out of accelerator memory",
    "host-oom": "ran out of host memory",
    "collective-timeout": "timed out waiting for other ranks",
    "device-assert": "hit an assertion or a bad address on the device",
    "hardware-fault": "hit a hardware fault",
    "node-failure": "lost a node",
    "disk-full": "ran out of disk space",
    "corrupt-checkpoint": "could not read a damaged checkpoint",
    "dataloader-crash": "lost a data loader worker",
    "port-in-use": "could not listen on a port that another process holds",
    "time-limit": "was stopped at its time limit",
    "preempted": "was preempted or requeued",
    "cancelled": "was stopped from outside",
    "nan-loss": "stopped on a value that is not finite",
    "loss-scale-collapse": "overflowed in fp16 until the loss scale reached its floor",
    "tracer-leak": "leaked JAX tracers out of a traced function",
    "exception": "died",
}

ADVICE = {
    "device-oom": "Lower the micro-batch or the sequence length, recompute activations, or shard over more devices.",
    "host-oom": (
        "Ask for more memory (--mem), or use fewer loader workers and less offloading. `sacct -o MaxRSS` shows the "
        "peak."
    ),
    "memory-leak": (
        "Look for tensors that outlive their step, such as a loss that is summed or stored without .item() or "
        ".detach()."
    ),
    "collective-timeout": (
        "No rank shows a fault of its own here. Read the other ranks' logs, check that all ranks make the same "
        "collective calls, and rerun with NCCL_DEBUG=INFO."
    ),
    "device-assert": (
        "Check what the assertion names: most often a token id or a label is out of range. CUDA_LAUNCH_BLOCKING=1 "
        "shows "
        "the true line."
    ),
    "hardware-fault": "Resume on other nodes (--exclude), and report this one to its administrators.",
    "node-failure": "Resume from the last checkpoint. With --requeue, Slurm does that by itself.",
    "disk-full": "Free space or quota and keep fewer checkpoints. The file that was being written is probably damaged.",
    "corrupt-checkpoint": (
        "Resume from the checkpoint before it. Save under a temporary name and rename, so that a kill cannot tear a "
        "file."
    ),
    "dataloader-crash": (
        "Rerun with no workers to see the fault directly. For a bus error, enlarge /dev/shm (docker --shm-size)."
    ),
    "port-in-use": "Give each job its own port (--master-port), or stop the process that holds it.",
    "time-limit": (
        "Resume from the last checkpoint. Ask for more time, or save on a signal before the limit (--signal=USR1@120)."
    ),
    "preempted": "Resume from the last checkpoint. Save on SIGTERM and submit with --requeue.",
    "cancelled": (
        "If you did not stop it: under Slurm, `sacct -j JOB -o State%30` names who did. SIGHUP means that its "
        "terminal closed."
    ),
    "nan-loss": (
        "Resume from before it, with a lower rate, gradient clipping, or bf16 in place of fp16. Check that batch's "
        "data."
    ),
    "loss-scale-collapse": "Train in bf16, or lower the rate. Resume from before the overflows began.",
    "tracer-leak": (
        "Find where a traced value is stored outside its function (a global, a cache, self), and return it instead. "
        "Look for arrays of these shapes: the holder that JAX names may be its checker's own."
    ),
    "hang": "Take stacks with `py-spy dump` next time, and set a collective timeout so that a stuck job ends early.",
    "exception": "Start from the quoted line.",
}
