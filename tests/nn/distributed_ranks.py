"""What each rank of test_distributed.py does. It writes its findings to the working directory."""

import json
import warnings
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from support import ConvNet, LoopNet, cyclic_spec, narrow_spec, prior, random_spec
from test_docs import BLOCK, ROOT
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import kpnn2_pyg as kp

SPEC, NARROW = random_spec(1), narrow_spec(0)
MODELS = {
    "stack": (SPEC, kp.HopStack, lambda batch: [batch]),
    "prelu": (SPEC, lambda spec: kp.HopStack(spec, "prelu"), lambda batch: [batch]),
    "loop": (SPEC, LoopNet, lambda batch: [batch.x.view(len(batch), -1)[:, : SPEC.layer_dims[0]]]),
    "conv": (NARROW, ConvNet, lambda batch: [batch.x, batch.edge_index]),
    "steady": (cyclic_spec(), kp.SteadyState, lambda batch: [batch]),
}
# Rank 0 has "a>H b>H c>K H>Y K>Y".
OTHERS = {
    "same": lambda: stack("K>Y H>Y c>K b>H a>H"),
    "renamed": lambda: stack("a>H b>H d>K H>Y K>Y"),
    "rewired": lambda: stack("a>H c>H b>K H>Y K>Y"),
    "larger": lambda: stack("a>H b>H c>K a>K H>Y K>Y"),
    "constrained": lambda: stack("a>H b>H c>K H>Y K>Y", constraint=nn.Softplus()),
}


def stack(edges, **options):
    return nn.Sequential(kp.HopStack(kp.parse_layered(prior(edges)), **options), nn.Linear(1, 1))


def gradients(model, arguments):
    model.zero_grad()
    model(*arguments).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compare_with_one_process(spec, build, arguments):
    """The largest relative error over three steps, and the last step's exchanges."""
    values = np.random.default_rng(0).normal(size=(24, len(spec.input_nodes)))
    dataset = kp.PriorDataset(spec, pd.DataFrame(values, columns=spec.input_nodes))
    shared = kp.DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False))
    model, alone, errors = DistributedDataParallel(build(spec)), build(spec), []
    alone.load_state_dict(model.module.state_dict())
    for part, whole in zip(shared, kp.DataLoader(dataset, 8), strict=True):
        profile = torch.profiler.profile(acc_events=True)
        with profile if len(errors) == 2 else nullcontext():
            found = gradients(model, arguments(part))
        expected = gradients(alone, arguments(whole))
        errors.append(float((found - expected).abs().max() / expected.abs().max()))
    exchanges = Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))
    return {"error": max(errors), "exchanges": exchanges}


def refusal(model, **options):
    try:
        DistributedDataParallel(model, **options)
    except kp.PriorError as error:
        return [str(error), error.offenders]
    return None


def main():
    warnings.simplefilter("error")
    example = {}
    page = "\n".join(BLOCK.findall((ROOT / "docs/distributed.md").read_text()))
    exec(page.partition("if distributed.is_torchelastic_launched")[0], example)
    distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    found = {name: compare_with_one_process(*case) for name, case in MODELS.items()}
    for name, other in OTHERS.items():
        found[name] = refusal(other() if rank else stack("a>H b>H c>K H>Y K>Y"))
    own_group, _ = distributed.new_subgroups(1)
    found["own group"] = refusal(OTHERS["renamed" if rank else "same"](), process_group=own_group)
    # These must not wait for the other rank.
    wrapped = DistributedDataParallel(OTHERS["same"]())
    if rank:
        found["unsynchronised"] = refusal(OTHERS["renamed"](), init_sync=False)
        wrapped.module = wrapped.module
    example["train"]()
    Path(f"rank{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
