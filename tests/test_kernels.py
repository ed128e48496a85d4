import subprocess
import sys

MANY_SHAPES = """
import psutil, torch
from autov_cli.vlm.kernels import causal_attention

torch.set_num_threads(1)
queries = torch.ones(1, 15, 64).bfloat16()
for length in range(300, 900):
    keys = torch.ones(5, length, 64).bfloat16()
    causal_attention(queries, keys, keys)
    if length in (400, 899):
        print(psutil.Process().memory_info().rss)
"""


def test_memory_does_not_grow_with_the_number_of_prompt_lengths():
    early, late = map(int, subprocess.check_output([sys.executable, "-c", MANY_SHAPES]).split())
    assert late - early < 100e6
