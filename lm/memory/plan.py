"""Choose a pass size that fits before any weights are downloaded, or say which settings would fit."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from litpolicy.errors import UsageError
from litpolicy.lm.hub.source import ModelSource
from litpolicy.lm.kernels.four_bits import BLOCK
from litpolicy.runtime.machine.memory import WAYS_OUT, available_bytes, free_bytes
from litpolicy.runtime.messages import Warnings, log

from .estimate import USABLE, Estimator, MemoryDemand, MemoryPlan

GPU_PASS = 4096
CPU_PASS = 1024
SMALLEST_PASS = 256
SHORT_ROW = 512  # if not even this much of the longest row fits, the model is to blame
MORE_GPUS = (2, 4, 8, 16, 32, 64)


class MemoryPlanner:
    """Plans one job.

    Args:
        processes: Those on this node, which share its main memory.
    """

    def __init__(self, source: ModelSource, job: MemoryDemand, processes: int) -> None:
        self.source = source
        self.job = job
        self.workload = job.workload
        self.processes = processes
        self.on_gpu = self.workload.device.type == "cuda"
        self.available = free_bytes(self.workload.device) // (processes if self.workload.device.type == "cpu" else 1)
        self._estimator = Estimator(source, job, self.available)
        self.plan = self._estimator.plan

    def choose(self, warnings: Warnings) -> MemoryPlan:
        """Return the plan with the user's pass size, or else the largest that fits. Refuse a job that cannot fit."""
        smallest = self.plan(SMALLEST_PASS, min(self.workload.longest_row, SHORT_ROW))
        if (smallest.total if self.on_gpu else smallest.lasting) > USABLE * self.available:
            count = self._estimator.counts.total / 1e9
            raise UsageError(
                f"{self.source.base} has {count:.2g} billion weights, and needs {smallest}, and a twentieth to spare. "
                f"{self._cause()}{self._ways_out()}"
            )
        self._require_room_for_longest_row()
        plan = self._largest(self._estimator)
        if plan.fits:
            log.info(f"Memory on each {'GPU' if self.on_gpu else 'process'}: {plan}")
        else:
            warnings.add(f"The largest pass may not fit in memory: it needs {plan}. {self._ways_out()}")
        loaders = 1 if self.workload.shards > 1 else self.processes
        loaded = plan.weights * self.workload.shards
        host = available_bytes(torch.device("cpu"))
        if self.on_gpu and not self.job.in_4_bits and loaders * loaded > host:
            who = f"Each of the {loaders} processes" if loaders > 1 else "The main process"
            warnings.add(
                f"{who} loads {loaded / 1e9:,.0f} GB of weights through main memory, of which this job may use "
                f"{host / 1e9:,.0f} GB. If a process is killed, ask for more."
            )
        return plan

    def _require_room_for_longest_row(self) -> None:
        length = self.workload.longest_prompt or self.workload.longest_row
        plan = self.plan(SMALLEST_PASS, length)
        needed = plan.total if self.on_gpu else plan.lasting + plan.activations
        if length > SHORT_ROW and needed > USABLE * self.available:
            raise UsageError(
                f"The longest row has {length:,} tokens, and needs {plan}. Set data.max_length, or use more memory."
            )

    def _cause(self) -> str:
        """Say why a model in 4 bits is larger than that suggests, if it is."""
        count = self._estimator.unrounded_experts / 1e9
        if not count:
            return ""
        cause = f"Its experts, {count:.2g} billion weights, are not in 4 bits"
        if self.source.is_quantised:
            return f"{cause}: bitsandbytes left them out. Name the unquantised model, with model.quantization nf4. "
        if self.source.rounds_experts:
            return f"{cause}: their size is no multiple of {BLOCK}. "
        return f"{cause}, since the adapter was trained on them as they are. "

    def _largest(self, estimator: Estimator) -> MemoryPlan:
        if estimator.job.tokens_per_pass is not None:
            return estimator.plan(estimator.job.tokens_per_pass)
        budget = CPU_PASS
        if self.on_gpu:
            budget = GPU_PASS
        elif self.workload.has_episodes:  # a group of them is long, and each further pass repeats its prompt
            budget = 2 * CPU_PASS
        while budget > SMALLEST_PASS and not estimator.plan(budget).fits:
            budget //= 2
        return estimator.plan(budget)

    def _ways_out(self) -> str:
        """List the settings that would fit, each with the least memory that it needs."""
        found: dict[frozenset[str], str] = {}
        for settings, job in self._alternatives():
            kinds = frozenset(setting.partition(" on ")[0] for setting in settings)
            estimator = Estimator(self.source, replace(job, tokens_per_pass=None), self.available)
            if not any(others <= kinds for others in found) and self._largest(estimator).fits:
                found[kinds] = f"{' with '.join(settings)} ({estimator.plan(SMALLEST_PASS).total / 1e9:,.1f} GB)"
        if not found:
            return f"Choose a smaller model, shorter rows or more memory. {WAYS_OUT}"
        return f"These would fit, fastest first: {'; '.join(list(found.values())[:5])}."

    def _alternatives(self) -> Iterator[tuple[list[str], MemoryDemand]]:
        """Yield changed jobs, in the order of what they cost in speed."""
        job = self.job
        workload = job.workload
        changes = []
        if job.tokens_per_pass is not None:
            changes.append((["model.max_tokens_per_pass null"], job))
        if workload.shards > 1 and workload.samples and not workload.samples_in_updates:
            quiet = replace(job, workload=replace(workload, samples=False))
            changes.append((["model.val_answers 0 and model.test_answers 0"], quiet))
        adapter = ["model.lora.r 16"] if job.lora is None and self.source.adapter is None else []
        adapted = replace(job, lora={"r": 16}) if adapter else job
        if adapter:
            changes.append((adapter, adapted))
        if job.lora is None and workload.shards == 1 and workload.bytes_per_trained_weight % 16 == 0:
            factored = replace(workload, bytes_per_trained_weight=workload.bytes_per_trained_weight // 2)
            changes.append((["model.optimizer adafactor"], replace(job, workload=factored)))
        for count in sorted({workload.processes, *(MORE_GPUS if self.on_gpu else ())}):
            if count > workload.shards and count >= workload.processes and not job.in_4_bits:
                sharded = replace(job, workload=replace(workload, shards=count))
                changes.append(([f"trainer.strategy fsdp on {count} devices"], sharded))
        yield from changes
        recomputing = [] if job.gradient_checkpointing else ["model.gradient_checkpointing true"]
        for settings, changed in [([], job), *changes] if recomputing else ():
            yield [*settings, *recomputing], replace(changed, gradient_checkpointing=True)
        if adapted.lora is not None and not job.in_4_bits and workload.shards == 1:
            quantised = replace(adapted, in_4_bits=True)
            yield [*adapter, "model.quantization nf4"], quantised
            yield [*adapter, "model.quantization nf4", *recomputing], replace(quantised, gradient_checkpointing=True)
