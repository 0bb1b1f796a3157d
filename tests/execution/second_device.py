"""A second device for any build of torch. It computes on the CPU, and like CUDA refuses to mix with it.

Importing this registers a backend for the whole process, so only `on_second_device.py` does.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "second"
torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME)
torch.get_device_module(NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
torch.get_device_module(NAME).manual_seed = torch.default_generator.manual_seed
# Its autocast casts nothing.
AUTOCAST = torch.library.Library("_", "IMPL")
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

aten = torch.ops.aten
# CUDA copies between devices, and takes indices from the host.
CROSSING = {aten._to_copy, aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}
# With these, the host waits for a value or for a shape that depends on values.
WAITING = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}


class MixedDevicesError(RuntimeError):
    pass


@dataclass
class Counts:
    operations: int = 0  # other than views, which launch nothing
    host_reads: int = 0


class Remote(torch.Tensor):
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=f"{NAME}:0",
        )
        tensor.values_on_host = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):  # safetensors looks for tensors that share memory.
        return self.values_on_host.untyped_storage()

    def data_ptr(self):
        return self.values_on_host.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return DEVICE.execute(operation, args, kwargs or {})


class Device(TorchDispatchMode):
    """As a mode it also sees the factories, which have no tensor to dispatch on."""

    counts = Counts()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.execute(operation, args, kwargs or {})

    def execute(self, operation, args, kwargs):
        if operation.overloadpacket is aten.to:  # In inference mode, nothing has taken it apart.
            with self:
                return operation.decompose(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        remote = [tensor for tensor in inputs if isinstance(tensor, Remote)]
        destination = kwargs["device"].type if kwargs.get("device") else None
        if not remote and destination != NAME:
            return operation(*args, **kwargs)

        mixes = remote and any(tensor.is_cpu and tensor.ndim for tensor in inputs)
        if kwargs.get("generator") or (mixes and operation.overloadpacket not in CROSSING):
            raise MixedDevicesError(f"{operation} got something of the CPU's")
        self._count(operation, inputs, destination)

        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.values_on_host, (args, kwargs))
        if destination:
            kwargs["device"] = torch.device("cpu")
        outputs = operation(*args, **kwargs)
        if destination == "cpu":
            return outputs
        changed_in_place = {id(getattr(tensor, "values_on_host", tensor)): tensor for tensor in inputs}

        def wrapped(values):
            return changed_in_place[id(values)] if id(values) in changed_in_place else Remote(values)

        # A view is an inference tensor exactly if its base is.
        is_inference = inputs[0].is_inference() if operation.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference):
            return tree_map_only(torch.Tensor, wrapped, outputs)

    def _count(self, operation, inputs, destination):
        kind = operation.overloadpacket
        by_mask = kind is aten.index and any(tensor.dtype == torch.bool for tensor in inputs[1:])
        into_host = destination == "cpu" or (kind is aten.copy_ and inputs[0].is_cpu)
        self.counts.host_reads += kind in WAITING or by_mask or into_host
        self.counts.operations += not operation.is_view


DEVICE = Device()
_foreach_supported_types.append(Remote)


@contextmanager
def plugged_in():
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies from the CPU.
    try:
        with DEVICE, torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(False)


@contextmanager
def counting():
    DEVICE.counts = counts = Counts()
    yield counts
    DEVICE.counts = Counts()
