"""Names load on first use, each use imports only what it needs, and nothing else changes."""

import os
import subprocess
import sys
from textwrap import dedent

import pandas as pd
import pytest
import torch

import kpnn2_pyg as kp

EDGES = {"source": ["a", "b", "c", "H", "b"], "target": ["H", "H", "H", "Y", "Y"]}


def run(code, folder):
    """The modules that ``code`` leaves imported in a new process."""
    script = f"import sys\nimport kpnn2_pyg as kp\n{dedent(code)}\nprint(*sys.modules)"
    paths = os.pathsep.join([os.path.dirname(kp.__path__[0]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_every_public_name_is_listed_and_loads():
    namespace = {}
    exec("from kpnn2_pyg import *", namespace)
    assert {"HopStack", "datasets", "__version__"} <= set(kp.__all__) <= set(dir(kp))
    assert all(namespace[name] is getattr(kp, name) for name in kp.__all__)
    with pytest.raises(AttributeError, match="no attribute 'HopStak'"):
        _ = kp.HopStak


def test_the_bare_import_loads_no_other_package(tmp_path):
    assert not run("", tmp_path) & {"numpy", "pandas", "torch"}


def test_priors_tables_and_checking_need_no_torch(tmp_path):
    pd.DataFrame(EDGES).to_csv(tmp_path / "prior.csv", index=False)
    (tmp_path / "data.csv").write_text("sample,a,b,c\ns1,0.5,1.5,2.5\ns2,3.5,4.5,5.5\n")
    code = """
        from contextlib import suppress
        from kpnn2_pyg.cli import main

        edges, _ = kp.prune(kp.read_edgelist("prior.csv"))
        spec = kp.parse_layered(edges)
        assert kp.align_inputs(kp.read_table("data.csv", spec).columns, spec).tolist() == [0, 1, 2]
        assert kp.LayeredSpec.from_dict(spec.to_dict()) == spec != kp.parse_adjacency(edges)
        assert len(spec.node_table()) == 5
        kp.datasets, kp.read_gmt, kp.read_obo, kp.read_reactome, kp.read_sif, kp.read_graphml
        assert main(["check", "prior.csv", "--data", "data.csv"]) == 0
        with suppress(SystemExit):
            main(["fit", "--help"])
    """
    assert not run(code, tmp_path) & {"torch", "torch_geometric", "numba", "xarray"}


def test_a_first_step_loads_no_analysis_and_draws_no_random_number(tmp_path):
    kp.HopStack(kp.parse_layered(pd.DataFrame(EDGES)))(torch.ones(3))
    code = f"""
        import pandas as pd
        spec = kp.parse_layered(pd.DataFrame({EDGES}))
        import random, numpy as np, torch

        def after(call):
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            call()
            return random.random(), np.random.rand(), torch.rand(1, device="cpu").item()

        with torch.device("meta"), torch.inference_mode():
            assert after(lambda: (kp.HopStack, kp.DataLoader)) == after(lambda: None)
        table = pd.DataFrame(np.ones((2, 3)), columns=spec.input_nodes)
        batch = next(iter(kp.DataLoader(kp.PriorDataset(spec, table))))
        kp.HopStack(spec)(batch).sum().backward()
        # The test's own process has left the kernels on disk.
        from kpnn2_pyg.kernels.cpu.backend import SWEEPS
        assert [kernel.cache_hits for kernel in SWEEPS.compiled[torch.float32].values()] == [1, 1]
        kp.PackedMultiheadAttention, kp.MaskedLinear, kp.SteadyState, kp.HopConv

        saved = {{0: torch.tensor([[1.0, 2.0, 3.0]]), 1: torch.tensor([[4.0]])}}
        gather = torch.compile(
            lambda saved: kp.gather_hop_inputs(saved, spec.hops[1]), backend="eager", fullgraph=True
        )
        assert gather(saved).tolist() == [[2.0, 4.0]]
    """
    unneeded = {"xarray", "scipy.stats", "sklearn", "kpnn2_pyg.explain", "kpnn2_pyg.analysis"}
    assert not run(code, tmp_path) & unneeded


def test_several_threads_may_be_the_first_to_use_a_name(tmp_path):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        names = ["HopStack", "DataLoader", "Explainer", "PriorDataset", "SAN", "parse_layered"]
        found = ThreadPoolExecutor(len(names)).map(lambda name: getattr(kp, name), names)
        assert [value.__name__ for value in found] == names
    """
    assert "torch_geometric" in run(code, tmp_path)


@pytest.mark.parametrize("first", ["import torch; importlib.reload(kp)", "import torch; kp.Hop"])
def test_saved_names_load_as_weights_once_torch_and_the_package_have_met(first, tmp_path):
    spec = kp.parse_layered(pd.DataFrame(EDGES))
    torch.save([spec.registry, spec.hops[0].source_index], tmp_path / "saved.pt")
    code = f"""
        import importlib
        assert not any("kpnn2" in type(finder).__module__ for finder in sys.meta_path)
        {first}

        registry, index = torch.load("saved.pt", weights_only=True)
        assert (registry.fingerprint, index) == ({spec.fingerprint!r}, (0, 1, 2))
    """
    assert "torch_geometric" not in run(code, tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_forked_during_another_threads_import_can_import(tmp_path):
    code = """
        import os, signal, threading, time

        kp.Kpnn2Error
        threading.Thread(target=lambda: kp.parse_layered).start()
        while "pandas" not in sys.modules:
            time.sleep(0.001)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not callable(kp.PriorError))
        assert os.wait()[1] == 0
    """
    assert "pandas" in run(code, tmp_path)


def test_a_prior_parsed_before_torch_is_imported_compiles_whole(tmp_path):
    code = f"""
        import pandas as pd

        spec = kp.parse_layered(pd.DataFrame({EDGES!r}))
        assert "torch" not in sys.modules
        import torch

        model, x = kp.HopStack(spec, "softsign"), torch.randn(3, len(spec.input_nodes))
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), model(x))
    """
    assert "torch_geometric" in run(code, tmp_path)
