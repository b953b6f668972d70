"""From tests/, `python -m generated FIRST COUNT` judges the loops of those seeds."""

import argparse
import gc
import logging

import torch

from generated.oracle import (
    judge,
    shrink,
)
from generated.recipes import draw_recipe


def main():
    parser = argparse.ArgumentParser(description="Prints the seeds whose loops fail, and a total.")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--shrink", action="store_true", help="print the smallest recipes")
    arguments = parser.parse_args()
    logging.getLogger("nancheck").setLevel(logging.CRITICAL + 1)
    torch.optim.SGD([torch.zeros(1)])  # imports much of torch
    gc.freeze()  # or each search for optimizers would walk it all
    failures = 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        recipe = draw_recipe(seed)
        if problem := judge(recipe):
            if arguments.shrink:
                recipe, problem = shrink(recipe, problem)
            failures += 1
            print(f"{seed} | {problem} | {recipe}", flush=True)
    print(f"{failures} of {arguments.count} loops failed")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
