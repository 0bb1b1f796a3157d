"""The layout that the flags ask for, or the reason why it can't be."""

from llama_small.config.architecture import divisors
from llama_small.config.own_code import is_own_code
from llama_small.config.plan import Plan
from llama_small.config.settings import ExecutionSettings
from llama_small.errors import UserError
from llama_small.model.probes import is_plain_llama
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World


def check_layout(settings: ExecutionSettings, plan: Plan, processes: int) -> None:
    architecture = plan.architecture
    size = settings.tensor_parallel
    if size > 1 or settings.fsdp:
        flag = "--fsdp" if settings.fsdp else "--tensor-parallel"
        for name in ("variant", "optimizer"):
            if is_own_code(getattr(plan, name)):
                raise UserError(
                    f"{flag} splits the weights, and --{name} {getattr(plan, name)} needs them whole. "
                    f"Drop {flag}: several processes then share each batch."
                )
    if size > 1 and not is_plain_llama(architecture):
        raise UserError("--tensor-parallel can split only a plain LLaMA, and model/ is edited. Use --fsdp.")
    if settings.fsdp and size > 1:
        raise UserError("--fsdp can't be combined with --tensor-parallel. Drop one of them.")
    fitting = [n for n in divisors(architecture.kv_heads) if architecture.hidden_dim % n == 0]
    if size not in fitting:
        raise UserError(
            f"--tensor-parallel {size} must divide the {architecture.kv_heads} KV heads and the "
            f"hidden width {architecture.hidden_dim}: choose from {fitting}."
        )
    if processes % size:
        raise UserError(
            f"--tensor-parallel {size} must divide the number of processes, {processes}: choose from "
            f"{[n for n in fitting if processes % n == 0]}, or run `torchrun --nproc-per-node {size}`."
        )


def choose_layout(settings: ExecutionSettings, world: World) -> Layout:
    # Each of these libraries takes a second to import.
    if settings.tensor_parallel > 1:
        from llama_small.parallel.tensor_parallel import TensorParallel

        return TensorParallel(world, settings.tensor_parallel)
    if settings.fsdp and world.size > 1:
        from llama_small.parallel.fully_sharded import FullySharded

        return FullySharded(world)
    return Layout(world)
