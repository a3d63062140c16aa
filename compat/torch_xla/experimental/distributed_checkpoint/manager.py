"""Takes checkpoints at intervals, each in a folder named by its step."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from torch_xla import _XLAC, runtime
from torch_xla.experimental.distributed_checkpoint._helpers import _sharded_cpu_state_dict
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner

# PyTorch writes it last, so a folder without it holds no checkpoint.
_METADATA = ".metadata"


class CheckpointManager:
    """Keeps the latest `max_to_keep`, or with 0 all of them.

    With `chkpt_on_preemption`, SIGTERM does not end the process, but has the next step saved.
    With several processes, all make the same calls, and share the folder.
    """

    def __init__(
        self,
        path: str,
        save_interval: int,
        max_to_keep: int = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if save_interval < 1 or max_pending_async < 1 or max_to_keep < 0:
            raise ValueError(
                "save_interval and max_pending_async must be at least 1, and max_to_keep at least 0"
            )
        self._voters: dist.ProcessGroup | None = None
        if runtime.process_count() > 1:
            if not dist.is_initialized():
                raise RuntimeError("With several processes, call init_process_group first")
            # The writer's thread must not share a group with the training loop.
            process_group = process_group or dist.new_group(backend="gloo")
            self._voters = dist.new_group(backend="gloo")
        self.base_path = str(path).rstrip("/")
        self.save_interval, self.max_to_keep = save_interval, max_to_keep
        self.chkpt_on_preemption = chkpt_on_preemption
        self._group, self._most_pending = process_group, max_pending_async
        self._files, self._root = fsspec.url_to_fs(self.base_path)
        saved = sorted(self._files.glob(f"{self._root}/*/{_METADATA}"), key=self._files.modified)
        self._steps = [int(name) for file in saved if (name := file.split("/")[-2]).isdecimal()]
        self._saving, self._writer = threading.Lock(), ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []
        if chkpt_on_preemption:
            _XLAC._activate_preemption_sync_manager()

    def all_steps(self) -> list[int]:
        return sorted(self._steps)

    def reached_preemption(self, step: int) -> bool:
        """Whether any of the processes has had the signal."""
        if not self.chkpt_on_preemption:
            return False
        reached = torch.tensor(int(_XLAC._sync_point_reached(step)), device="cpu")
        if self._voters is not None:
            dist.all_reduce(reached, group=self._voters)
        return bool(reached)

    def should_save(self, step: int) -> bool:
        return step % self.save_interval == 0 or self.reached_preemption(step)

    def save(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Return whether this step was saved."""
        if is_due := force or self.should_save(step):
            self.join()
            self._save(step, state_dict)
        return is_due

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool = False) -> bool:
        """Like `save`, but once the state is on the host, a thread writes it."""
        if is_due := force or self.should_save(step):
            self._wait_until(self._most_pending - 1)
            self._pending.append(
                self._writer.submit(self._save, step, _sharded_cpu_state_dict(state_dict))
            )
        return is_due

    def join(self) -> None:
        """Wait for the thread, and raise what it has raised."""
        self._wait_until(0)

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        self.join()
        if step not in self._steps:
            raise ValueError(f"{self.base_path} has no step {step}, only {self.all_steps()}")
        dcp.load(
            state_dict,
            checkpoint_id=f"{self.base_path}/{step}",
            planner=SPMDLoadPlanner(),
            process_group=self._group,
        )

    def _wait_until(self, pending: int) -> None:
        while len(self._pending) > pending:
            self._pending.pop(0).result()

    def _save(self, step: int, state_dict: dict[str, Any]) -> None:
        with self._saving:
            # An earlier checkpoint of this step stays until the new one is whole.
            draft, folder = f"{step}.partial", f"{self._root}/{step}"
            dcp.save(
                state_dict,
                checkpoint_id=f"{self.base_path}/{draft}",
                planner=SPMDSavePlanner(),
                process_group=self._group,
            )
            steps = [*(each for each in self._steps if each != step), step]
            outdated = steps[: -self.max_to_keep]
            if runtime.process_index() == 0:
                if self._files.exists(folder):
                    self._files.rm(folder, recursive=True)
                self._files.mv(f"{self._root}/{draft}", folder, recursive=True)
                for each in outdated:
                    self._files.rm(f"{self._root}/{each}", recursive=True)
            if runtime.process_count() > 1:
                dist.barrier(self._group)
            self._steps = steps[len(outdated) :]
