"""A backend that runs Gloo and then spoils the result, as broken software or hardware would."""

import torch
import torch.distributed as dist

import checked_nccl


def after(work, spoil):
    work.wait()
    spoil()
    return work


class Faulty(dist.BackendBase):
    fault = None
    """Takes this rank's result, and every rank's input to an all_reduce."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "faulty"

    def spoil(self, result, inputs=()):
        return lambda: Faulty.fault and Faulty.fault(result.data, inputs)

    def allreduce(self, tensors, options):
        inputs = [torch.empty_like(tensors[0]) for _ in range(self.size())]
        self.gloo.allgather([inputs], tensors).wait()
        return after(self.gloo.allreduce(tensors, options), self.spoil(tensors[0], inputs))

    def reduce(self, tensors, options):
        return after(self.gloo.reduce(tensors, options), self.spoil(tensors[0]))

    def broadcast(self, tensors, options):
        return after(self.gloo.broadcast(tensors, options), self.spoil(tensors[0]))

    def all_gather_single(self, output, source, options):
        work = self.gloo.allgather([list(output.chunk(self.size()))], [source])
        return after(work, self.spoil(output))

    def reduce_scatter_single(self, output, source, options):
        total = source.clone()
        work = self.gloo.allreduce([total])
        work.wait()
        output.copy_(total.chunk(self.size())[self.rank()])
        return after(work, self.spoil(output))

    def all_to_all_single(self, output, source, output_splits, input_splits, options):
        work = self.gloo.alltoall_base(output, source, output_splits, input_splits, options)
        return after(work, self.spoil(output))


def swap_halves(result, _inputs):
    result.copy_(result.roll(len(result) // 2))


def flip_bit(bit):
    def flip(result, _inputs):
        result.view(torch.int32)[5] ^= 1 << bit

    return flip


def on_rank(rank, fault):
    return lambda result, inputs: dist.get_rank() == rank and fault(result, inputs)


dist.Backend.register_backend("faulty", Faulty, devices=["cpu"])
checked_nccl.register("checked_faulty", cpu="faulty")
