"""A real Slurm on loopback: two nodes with two pretended GPUs each, no accounting, and a partition that preempts."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from helpers import need, wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")


def _free_ports(count):
    trials = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [trial.getsockname()[1] for trial in trials]
    for trial in trials:
        trial.close()
    return ports


class Cluster:
    def __init__(self):
        need(os.getuid() == 0 and all(map(shutil.which, PROGRAMS)), f"needs root, and {', '.join(PROGRAMS)}")
        self.folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, and munge wants its parents readable
        folder.chmod(0o755)
        host, (control, *ports) = socket.gethostname().partition(".")[0], _free_ports(3)
        settings = {
            "ClusterName": "tests",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": control,
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "AuthInfo": f"socket={folder}/munge",
            "StateSaveLocation": folder / "state",
            "SlurmdSpoolDir": folder / "spool-%n",
            "SlurmctldPidFile": folder / "control.pid",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core",
            "SlurmdParameters": "config_overrides",
            "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1",
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            "ReturnToService": 0,
            "KillWait": 30,
            "MinJobAge": 3600,
            "GresTypes": "gpu",
        }
        lines = [f"{key}={value}" for key, value in settings.items()]
        for number, port in enumerate(ports, 1):
            lines.append(f"NodeName=n{number} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=4 Gres=gpu:2")
        lines += ["PartitionName=usual Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=2"]
        self.conf = folder / "slurm.conf"
        self.conf.write_text("\n".join([*lines, ""]))
        for number in (0, 1):
            (folder / f"gpu{number}").symlink_to(os.devnull)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "key").touch(0o400)
        (folder / "key").write_bytes(os.urandom(128))
        self._environment = os.environ | {"SLURM_CONF": str(self.conf)}
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("pid", "log", "seed"))
        self._daemons = [self._start("munged", "-F", f"--key-file={folder}/key", f"--socket={folder}/munge", *files)]
        wait_for((folder / "munge").exists, 30)
        self.controller = self._start("slurmctld", "-D", "-c")
        self._daemons += [self.controller, *(self._start("slurmd", "-D", "-N", node) for node in ("n1", "n2"))]
        wait_for(
            lambda: self.call("sinfo", "-h", "-p", "usual", "-t", "idle", "-o", "%D %t", check=False) == "2 idle",
            60,
            0.2,
        )

    def _start(self, *command):
        with (self.folder / f"{command[0]}.out").open("ab") as log:
            return subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)

    def call(self, *command, check=True):
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def field(self, job, name="%T"):
        return self.call("squeue", "-h", "-t", "all", "-j", job, "-o", name)

    def nudge(self, job):
        """Past the two minutes that a requeued job must wait, if it is waiting."""
        if self.field(job) == "PENDING":
            time.sleep(1.1)  # Slurm revokes the job's credential for the second in which it ended
            self.call("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
            if "held" in self.field(job, "%r"):  # as it is after a launch that Slurm refused
                self.call("scontrol", "release", job, check=False)

    def clear(self):
        self.controller.send_signal(signal.SIGCONT)
        self.call("scancel", "-u", "root")
        wait_for(lambda: not self.call("squeue", "-h"), pause=0.2)

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.folder)
