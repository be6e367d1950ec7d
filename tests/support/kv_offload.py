"""vLLM's own KV offload with plain copies in the place of its CUDA kernel, so that the rest of it runs on a CPU."""

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CopyingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return CopyingWorker([cache.tensor for cache in kv_caches.tensors])


class CopyingWorker(OffloadingWorker):
    def __init__(self, tensors):
        self.tensors, self.host, self.finished = tensors, {}, []

    def submit_store(self, job_id, source, target):
        for block, chunk in zip(source.block_ids, target.block_ids, strict=True):
            self.host[chunk] = [tensor[block].clone() for tensor in self.tensors]
        self.finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, source, target):
        for chunk, block in zip(source.block_ids, target.block_ids, strict=True):
            for tensor, page in zip(self.tensors, self.host[chunk], strict=True):
                tensor[block] = page
        self.finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is complete when it has been submitted."""
