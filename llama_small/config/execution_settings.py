"""The settings of where and how a run executes."""

from dataclasses import dataclass

from llama_small.config import fields as parse
from llama_small.config.fields import Checked, OneOf, setting


@dataclass(frozen=True)
class ExecutionSettings(Checked):
    """Speed, memory and rounding; never the experiment."""

    micro_batch_size: int | None = setting(None, parse.count, "most sequences at once (default: what fits)")
    device: str = setting("auto", OneOf(("auto", "cpu", "cuda", "mps")), "auto is a GPU, else the CPU")
    precision: str = setting(
        "auto", OneOf(("auto", "fp32", "bf16", "fp16")), "auto is bf16 where it is native, fp16 on older GPUs"
    )
    compile: bool | None = setting(None, parse.switch, "use torch.compile (default: if the job repays it)")
    recompute: bool = setting(False, parse.switch, "recompute activations to save memory")
    tensor_parallel: int = setting(1, parse.count, "processes that share each layer")
    fsdp: bool = setting(False, parse.switch, "shard weights and optimizer over the processes")
