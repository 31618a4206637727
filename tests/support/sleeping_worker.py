"""A vLLM worker for the CPU that loses at sleep level 2 what a GPU's worker does. vLLM's own ignores the call."""

from vllm.v1.worker.cpu_worker import CPUWorker


class SleepingWorker(CPUWorker):
    def sleep(self, level=1):
        if level == 2:
            for parameter in self.model_runner.get_model().parameters():
                parameter.data.zero_()

    def wake_up(self, tags=None):
        pass
