"""What frameworks print as they fail, in their own formats."""

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 80, in <module>\n    loss.backward()\n'
HINT = " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF to avoid fragmentation."
TF = "2024-07-12 14:20:01.747561: W tensorflow/core/common_runtime/bfc_allocator.cc:497] "


def raised(line):
    return f"{TRACEBACK}{line}\n"


def steps(count, first=0):
    return "".join(f"epoch 1 step {step} loss 0.{step}\n" for step in range(first, first + count))


def torch_message(asked, free, live, cached, processes, ordinal=0):
    """From 2.1 on, on a card of 23.68 GiB."""
    return (
        f"CUDA out of memory. Tried to allocate {asked}. GPU {ordinal} has a total capacity of 23.68 GiB of which "
        f"{free} is free. {processes} Of the allocated memory {live} is allocated by PyTorch, and {cached} is "
        f"reserved by PyTorch but unallocated.{HINT}"
    )


def torch(*fields, **more):
    return raised(f"torch.OutOfMemoryError: {torch_message(*fields, **more)}")


def old_torch(asked, numbers):
    return raised(f"RuntimeError: CUDA out of memory. Tried to allocate {asked} (GPU 0; {numbers})")


def own(size):
    return f"Including non-PyTorch memory, this process has {size} memory in use."


def other(pid, size):
    return f"Process {pid} has {size} memory in use. "


def tensorflow(pool_mib=None, in_use_mib=None, shape="64,256,256,64", before=""):
    device = "/job:localhost/replica:0/task:0/device:GPU:0"
    text = ""
    if pool_mib:
        text += f"{TF}Created device {device} with {pool_mib} MB memory:  -> device: 0, name: RTX 3090, pci\n"
    if in_use_mib:
        text += f"{before}{TF}Stats: \nLimit:  {pool_mib << 20}\nInUse:  {in_use_mib << 20}\nMaxInUse:  1\n"
    return text + raised(
        "tensorflow.python.framework.errors_impl.ResourceExhaustedError: Graph execution error:\n\nDetected at node x\n"
        f"OOM when allocating tensor with shape[{shape}] and type float on {device} by allocator GPU_0_bfc"
    )


def jax(size):
    return raised(
        f"jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes."
    )


NEIGHBOUR_FIELDS = "2.00 GiB", "310.00 MiB", "5.50 GiB", "100.00 MiB", other(4242, "17.30 GiB") + own("6.05 GiB")
NEIGHBOUR = torch(*NEIGHBOUR_FIELDS)
TOO_BIG_FIELDS = "2.00 GiB", "500.00 MiB", "22.60 GiB", "90.00 MiB", own("23.17 GiB")
TOO_BIG = torch(*TOO_BIG_FIELDS)
FRAGMENTED = torch("3.00 GiB", "1.20 GiB", "14.00 GiB", "8.00 GiB", own("22.46 GiB"))
FOLLOW_ON = (
    "[rank1]:[E ProcessGroupNCCL.cpp:563] Watchdog caught collective operation timeout\n"
    + raised("torch.distributed.DistBackendError: NCCL error: remote process exited")
    + "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -9) local_rank: 1\n"
    + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
)
