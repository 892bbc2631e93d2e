"""Generate with a checkpoint cut across processes.

    lowprec quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-nvfp4 --recipe nvfp4_w4a16
    torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py smol-nvfp4

The count of processes must divide the model's KV heads. With fewer GPUs than that, it runs on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import lowprec


def main(checkpoint: str) -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    # ROCm's RCCL answers to the same name.
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)

    model = lowprec.load(checkpoint, device, tensor_parallel=True)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    # Every rank must choose the same tokens, so sampling would need one seed for all.
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20
    print(f"rank {dist.get_rank()} holds {size:.1f} MiB: {tokenizer.decode(tokens[0])!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
