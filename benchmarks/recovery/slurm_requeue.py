"""Start a private one-machine SLURM, and run the sbatch script of docs/running/clusters.md through a requeue.

apt-get install slurmctld slurmd slurm-client munge
python benchmarks/run.py slurm_requeue    # as root, in a container or a virtual machine
"""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from harness.processes import ROOT
from harness.tiny_jobs import scratch_jobs

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def wait_for(what, condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            logs = (f"{file}:\n{file.read_text()[-1500:]}" for file in (*Path().glob("*.log"), *Path().glob("*.out")))
            raise SystemExit(f"Gave up waiting for {what}.\n" + "\n".join(logs))
        time.sleep(0.2)


def start_slurm(stack, ports):
    folder = Path.cwd()
    Path("slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder, ports=ports))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    Path("munge.key").write_bytes(os.urandom(128))
    Path("munge.key").chmod(0o600)
    files = [
        f"--{name}={folder}/munge.{name.split('-')[0]}" for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    for command in (["munged", "-F", "--force", *files], ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
        log = stack.enter_context(Path(f"{command[0]}.log").open("w"))  # noqa: SIM115
        stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
        wait_for("munge", Path("munge.socket").exists, 20)
    wait_for("the node", lambda: output("sinfo", "-ho%T") == "idle", 40)


def main():
    with scratch_jobs() as jobs, ExitStack() as stack:
        from support.running import weights

        line = (*jobs.job("sft", 2)[1:-1], "--trainer.max_steps=200", "--trainer.val_check_interval=20")
        assert jobs.finish(jobs.start("fit", *line, "--name=whole", processes=2)) == [0, 0]
        start_slurm(stack, [jobs.free_port(), jobs.free_port()])
        Path("train.sbatch").write_text(
            re.search("```bash\n(.*?)```", (ROOT / "docs/running/clusters.md").read_text(), re.S)[1]
        )
        Path("cli.py").symlink_to(ROOT / "cli.py")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        job, run = output("sbatch", "--parsable", "train.sbatch", *line, "--name=job"), Path("runs/job/version_0")
        stack.callback(output, "scancel", job)
        wait_for("a checkpoint", (run / "checkpoints/last.ckpt").exists, 120)
        output("scancel", "--signal=USR1", job)  # as --signal does before the time limit
        wait_for("the job's end", lambda: "JobState=COMPLETED" in output("scontrol", "show", "job", job))
        print(
            *re.findall("^(?:Stopped|Requeue|Continuing|Trained).*", Path(f"slurm-{job}.out").read_text(), re.M),
            sep="\n",
        )
        assert "Restarts=1" in output("scontrol", "show", "job", job)
        whole = weights(Path("runs/whole/version_0"))
        assert all(weight.equal(whole[name]) for name, weight in weights(run).items())
        print("The requeued job ended with the weights of an unbroken run.")


if __name__ == "__main__":
    main()
