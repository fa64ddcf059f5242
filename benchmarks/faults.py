"""The fault campaign: real DDP training on three back ends, hit at random moments, must end as if nothing happened.

    python -m benchmarks.faults [--faults 63] [--seed 1] [--airflow] [--cache SECONDS] [--on BACK_END...] [--moves]

The store is on S3 and compares ETags as Ceph does, every pod gets a sidecar, and one SSH host is broken. Every other
run has a spare node. With --cache, Slurm and the SSH hosts have their root on a network file system that caches for
that long. With --moves, each run lists all back ends, and most faults send it from one to another.
"""

import argparse
import collections
import contextlib
import itertools
import random
import statistics
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

from benchmarks.campaign.controllers import OwnProcess, UnderAirflow, airflow_for
from benchmarks.campaign.mishaps import DIGITS, FAULTS, HANGING_SETUP, ON_A_NETWORK_FILE_SYSTEM, SAVE_EVERY, SICK
from benchmarks.campaign.roaming import WITH_MOVES, Roaming
from benchmarks.campaign.trial import STALL_SECONDS, STEPS_PER_FAULT, STEPS_PER_OUTAGE, VIOLATIONS, Trial, weights_of
from benchmarks.measure import laboratory
from tests.beds import REPOSITORY, WITH_THIS_PYTHON
from tests.beds.kubernetes import KubernetesBed
from tests.beds.kubernetes.faults import with_sidecars
from tests.beds.slurm import SlurmBed
from tests.lab import Lab
from tests.servers import s3_server

BACK_ENDS = ("slurm", "ssh", "kubernetes")
FAULTS_PER_RUN = 8


def model(steps, pause, **recovery):
    options = f"--steps {steps} --save-every {SAVE_EVERY} --pause {pause}"
    limits = {"stall_timeout": f"{STALL_SECONDS}s", "lease": "15s", "grace": "10s", "setup_timeout": "20s"}
    return {
        "code": str(REPOSITORY / "examples/digits"),
        "data": {"digits": str(DIGITS)},
        "command": "while sleep 5; do echo still here; done &\n"
        f"python train.py --data {{{{ data.digits }}}} --output {{{{ output_dir }}}} {options} "
        "{% if resume_from %}--resume {{ resume_from }}{% endif %}",
        "checkpoints": {"format": "torch", "collect_every": "5s"},
        "metrics": {"loss": r"step (?P<step>\d+) loss (\S+)"},
        "recovery": {**limits, "health_check": f"test ! -e {SICK}", **recovery},
        "setup": HANGING_SETUP,
        "slurm": {"partition": "low"},
        "airflow": {"retries": 20},
    }


def faults_for(back_end, count, seed, back_ends=BACK_ENDS, kinds=FAULTS):
    """All kinds in a shuffled order, again and again.

    Each back end starts further into the order, so that together they cover every kind as soon as they can.
    """
    rng, start, faults = random.Random(seed), back_ends.index(back_end) * len(kinds) // len(back_ends), []
    while len(faults) < count:
        order = rng.sample(kinds, len(kinds))
        faults += order[start:] + order[:start]
    return faults[:count]


@contextlib.contextmanager
def clusters(names, cache):
    """By back end: its bed or namespace, and the keys of its cluster file."""
    with contextlib.ExitStack() as stack:
        bed = stack.enter_context(SlurmBed.temporary("campaign", ACCOUNTING="1", ENFORCE="limits"))
        bed.open_account()
        if cache:
            bed.mount_network_file_system(cache)
        hosts = bed.hosts(shared=bool(cache), hosts=list(bed.NODES), setup=WITH_THIS_PYTHON)
        places = {"slurm": (bed, bed.slurm(setup=WITH_THIS_PYTHON)), "ssh": (bed, hosts)}
        if not cache:
            hosts["hosts"].append("login")
            bed.on("login", "touch", hosts["root"])
        if "kubernetes" in names:
            namespace = stack.enter_context(KubernetesBed().namespace())
            stack.enter_context(with_sidecars(namespace))
            places["kubernetes"] = namespace, namespace.cluster_with_this_machine()
        yield {name: places[name] for name in names}


def campaign(names, count, seed, cache, under_airflow, moves=False):
    """`count` faults on each back end, or in all if the runs move. Returns the trials."""
    steps = STEPS_PER_OUTAGE + STEPS_PER_FAULT * min(count, FAULTS_PER_RUN)
    with laboratory() as base, clusters(names, cache) as places, contextlib.ExitStack() as stack:
        s3 = stack.enter_context(s3_server(base.write("s3/log", "").parent))
        undisturbed = Lab(base.folder / "undisturbed").train(resources={"processes_per_node": 2}, **model(steps, 0))
        weights = weights_of(undisturbed.checkpoint.path)
        labs, proxies, connections = {name: Lab(base.folder / name) for name in names}, {}, {}
        for name, (place, keys) in places.items():
            proxies[name], connections[f"s3_{name}"] = stack.enter_context(s3.behind_proxy())
            stack.enter_context(proxies[name].like_ceph())
            store = {"url": s3.bucket(), "connection": f"s3_{name}"}
            for lab, spares in itertools.product((base, labs[name]), (0, 1)):
                lab.cluster(keys, place.connection, name)
                lab.credentials.connections[f"s3_{name}"] = s3.connection
                lab.model(f"{name}-{spares}", resources={"nodes": 2}, store=store, **model(steps, 0.04, spares=spares))
        if moves:
            labs, impatient = {"roaming": base}, {"ssh": {"recovery": {"queue_timeout": "10s"}}}
            proxies["roaming"] = proxies[name]
            for spares in (0, 1):
                keys = {"resources": {"nodes": 2}, "store": store, "overrides": impatient}
                base.model(f"roaming-{spares}", cluster=list(names), **keys, **model(steps, 0.04, spares=spares))
        airflow = stack.enter_context(airflow_for(base, connections)) if under_airflow else None

        def on(name):
            rng, lab, trials = random.Random(f"{seed} {name}"), labs[name], []
            kinds = WITH_MOVES if moves else ON_A_NETWORK_FILE_SYSTEM if cache else FAULTS
            faults = faults_for(name, count, seed, list(labs), kinds)
            try:
                while faults:
                    which = f"{name}-{1 - len(trials) % 2}"
                    controller = UnderAirflow(airflow, lab, which) if airflow else OwnProcess(lab, which, connections)
                    kind, place = (
                        (Roaming, {each: places[each][0] for each in names}) if moves else (Trial, places[name][0])
                    )
                    trials.append(trial := kind(lab, place, rng, steps, controller, proxies[name]))
                    trial.play(faults, weights)
                    if broken := [violation for violation in VIOLATIONS if trial.tally[violation]]:
                        print(broken, trial.blows, trial.run.read().model_dump_json(include={"attempts"}), flush=True)
            except Exception:  # Shown now, since the other back ends may go on for long.
                traceback.print_exc()
                raise
            return trials

        with ThreadPoolExecutor(3) as pool:
            return [trial for found in pool.map(on, labs) for trial in found]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=63, help="on each back end")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--airflow", action="store_true", help="run each under a real scheduler")
    parser.add_argument("--cache", type=int, default=0, metavar="SECONDS")
    parser.add_argument("--on", nargs="+", choices=BACK_ENDS)
    parser.add_argument("--moves", action="store_true")
    given = parser.parse_args()
    names = given.on or (BACK_ENDS[:2] if given.cache else BACK_ENDS)
    tally, delays = collections.Counter(), collections.defaultdict(list)
    for trial in campaign(names, given.faults, given.seed, given.cache, given.airflow, given.moves):
        tally.update({name: int(number) for name, number in trial.tally.items()})
        for how, seconds in trial.delays.items():
            delays[how] += seconds
            delays["in all"] += seconds
    for name, number in sorted(tally.items()):
        print(f"{name}: {number}")
    for how, seconds in sorted(delays.items()):
        median, longest = statistics.median(seconds), max(seconds)
        print(f"to the next step, {how}: median {median:.1f} s, longest {longest:.1f} s, of {len(seconds)}")
    sys.exit(any(tally[name] for name in (*VIOLATIONS, "wrong clusters")))


if __name__ == "__main__":
    main()
