"""One GPU beside our CPU engine on all cores, plain PyTorch loops and JAX. --rehearse: tiny, on the pretend GPU."""

import importlib.util
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from networks import CONFIG, PENALTIES, RATES, cancer, in_new_process, plain_loop, seeded_network
from sklearn.model_selection import StratifiedKFold
from timing import main, show, study, timed
from torch import nn

from fa_torch import devices

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT), str(ROOT / "configs" / "custom")]
warnings.filterwarnings("default", "Steps run eagerly|The .* engine is not used")
REHEARSE = "--rehearse" in sys.argv
EPOCHS, SEEDS = (1, 1) if REHEARSE else (50, 128)
ENGINES = ["stacked"] if REHEARSE else ["stacked", "triton"]
MANY = CONFIG | {
    "fit": CONFIG["fit"] | {"epochs": EPOCHS},
    "seeds": SEEDS,
    "validation": {"folds": 4, "test_fraction": 0.2},
}
FOLD_ROWS = 342


def ours(config, device, engine="auto"):
    """From the config to the results, the second time."""
    seconds, summary = timed(lambda: study(config | {"device": device, "engine": engine}), 2)
    loss = summary["best"]["metrics"].get("valid_log_loss")
    show(f"fa_torch on {device}, {summary['engine']}", seconds, f"valid log loss {loss:.4f}" if loss else "")
    return seconds


def fastest_on_gpu(config):
    return min(ours(config, "cuda", engine) for engine in ENGINES)


def loop_seconds(make_module, n_rows):
    gpu, (x, _, y, _) = devices.choose_device("cuda"), cancer()
    x, y = (torch.tensor(values[:n_rows]).float().to(gpu) for values in ((x - x.mean(0)) / x.std(0), y))

    def batches():
        return ((x[rows], y[rows]) for rows in torch.randperm(len(x), device=gpu).split(32))

    def train():
        plain_loop(make_module().to(gpu), nn.BCEWithLogitsLoss(), batches, EPOCHS)
        torch.cuda.synchronize()

    return timed(train, 3)[0]


def many():
    """4,096 networks of 30-64-64-1 (8 settings x 4 folds x 128 seeds), batch 32, 50 epochs."""
    own = fastest_on_gpu(MANY)
    show(f"our CPU engine on {torch.get_num_threads()} threads", ours(MANY, "cpu"), "", own, 5)


def one():
    """One such network on 456 rows."""
    data = {"name": "polynomial", "inputs": 30, "size": 456}
    config = {"task": "regression", "data": data, "model": MANY["model"], "fit": MANY["fit"]}
    config |= {"validation": {"folds": None}}
    own = fastest_on_gpu(config)
    ours(config, "cpu")
    show("plain PyTorch loop on the card", loop_seconds(seeded_network, 456), "", own, 20)


def module():
    """256 members (8 settings x 4 folds x 8 seeds) of configs/custom/gated.py."""
    from gated import Gated

    config = MANY | {"model": {"name": "custom", "factory": "gated:Gated"}, "seeds": min(8, SEEDS)}
    own, n_members = ours(config, "cuda"), 32 * config["seeds"]
    ours(config, "cpu")
    show(
        f"plain loop on the card, one timed x {n_members}",
        n_members * loop_seconds(lambda: Gated(30, 1), FOLD_ROWS),
        "",
        own,
        50,
    )


def jax_has_gpu():
    import jax

    return jax.default_backend() == "gpu"


def jax():
    """The networks of `many`, as one compiled program."""
    if not (importlib.util.find_spec("jax") and (REHEARSE or in_new_process(jax_has_gpu))):
        return print("  JAX is missing or cannot use this card, so it was not timed.")
    from jax_study import time_study

    own = fastest_on_gpu(MANY)
    torch.cuda.empty_cache()
    x, _, y, _ = cancer()
    folds = list(StratifiedKFold(4, shuffle=True, random_state=0).split(x, y))
    members = [(lr, l2, seed, fold) for lr in RATES for l2 in PENALTIES for seed in range(SEEDS) for fold in range(4)]
    _, warm, losses = in_new_process(time_study, x, y, folds, members, 1, EPOCHS)
    show("JAX vmap+scan, warm", warm, f"valid log loss {losses.reshape(8, -1).mean(axis=1).min():.4f}", own, 2)


def rule_cases():
    def size(full, tiny):
        return tiny if REHEARSE else full

    table = {"name": "polynomial", "inputs": size(100, 3), "size": size(20_000, 50)}
    wide = {"name": "mlp", "hidden": [size(512, 4)] * 2}
    images = {"data": {"factory": "digits_convnet:load"}, "model": {"factory": "digits_convnet:ConvNet"}}
    return {
        "small networks": MANY | {"seeds": size(32, 1)},
        "wide networks": {"task": "regression", "data": table, "model": wide, "seeds": size(8, 1)}
        | {"fit": {"epochs": size(5, 1), "batch_size": 512}},
        "a convolutional module": {"task": "classification", **images, "seeds": size(8, 1)}
        | {"fit": {"epochs": size(5, 1), "batch_size": size(32, 1024)}},
        "an exact fit": {"task": "regression", "data": table | {"inputs": size(1000, 3)}},
        "a neural bandit": {
            "task": "bandit",
            "agent": {"name": "neural"},
            "rounds": size(1000, 10),
            "seeds": size(128, 2),
        },
        "DQN": {"task": "td", "env": {"name": "cart_pole"}, "model": {"name": "mlp"}, "agent": {"name": "q"}}
        | {"steps": size(1500, 70), "seeds": size(128, 2)},
    }


def rule():
    """What `device: auto` estimates, beside warm times from the config to the results. It adds 2 s to start a GPU."""
    print(f"  {'seconds':<26}{'CPU est.':>10}{'measured':>10}{'GPU est.':>10}{'measured':>10}  auto")
    torch.ones(1, device=devices.choose_device("cuda"))
    for name, config in rule_cases().items():
        with mock.patch.object(devices, "gpu_is_faster", return_value=False) as asked:
            on_cpu = timed(lambda config=config: study(config | {"device": "auto"}), 2)[0]
        work = max((call.args[0] for call in asked.call_args_list), key=len)
        on_gpu = timed(lambda config=config: study(config | {"device": "cuda"}), 2)[0]
        cpu_estimate = sum(part.cpu_seconds(torch.get_num_threads()) for part in work)
        gpu_estimate = sum(part.gpu_seconds(devices.present_card()) for part in work)
        times = "".join(f"{seconds:10.2f}" for seconds in (cpu_estimate, on_cpu, gpu_estimate, on_gpu))
        print(f"  {name:<26}{times}  {'cuda' if devices.gpu_is_faster(work) else 'cpu'}", flush=True)


if __name__ == "__main__":
    if REHEARSE:
        from tests.gpu import pretend_gpu

        sys.argv.remove("--rehearse")
        pretend_gpu.install()
    if not torch.cuda.is_available():
        sys.exit("No GPU: torch finds no CUDA device here.")
    main({"many": many, "one": one, "module": module, "jax": jax, "rule": rule})
