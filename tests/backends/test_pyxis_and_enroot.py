"""NVIDIA's container tools, on real Slurm, through a double.

With REAL_NVIDIA set to a prefix that holds enroot, squashfs-tools, spank_pyxis.so and the beds' image as python.sqsh,
the same tests use those.
"""

import os

import pytest

from tests.beds import HERE, TOOLS
from tests.beds.slurm import SlurmBed
from tests.runs.test_environments import model, uv_mounts
from trainflow.admin.doctor import examine
from trainflow.agent import files
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.attempts.plan import plan, rehearsal

REAL = os.environ.get("REAL_NVIDIA")
IMAGE = f"{REAL or '/images'}/python.sqsh"
TEXT = "'$(id) \"a\"\n\\n é *'"
either_runtime = pytest.mark.parametrize("runtime", ["pyxis", "enroot"])


@pytest.fixture(scope="module")
def bed(main_slurm_bed):
    with SlurmBed.temporary("nvidia", **({"SPANK": f"{REAL}/spank_pyxis.so"} if REAL else {})) as bed:
        home = bed.path("/srv/shared/home/trainer")
        double = (HERE / "slurm/nvidia_double.py").read_text().replace("@TOOLS@", str(TOOLS))
        for name in () if REAL else ("srun", "enroot"):
            files.write(f"{home}/bin/{name}", double.encode(), 0o755)
        files.write(f"{home}/.profile", f"PATH={f'{REAL}/bin' if REAL else '$HOME/bin'}:$PATH\n".encode())
        for node in ("login", *bed.NODES) if REAL else ():  # To start the file itself, the bed's user would need FUSE.
            bed.ssh(f"bash -lc 'enroot create --force {IMAGE}'", node)
        yield bed


def image_for(runtime):
    return "python" if REAL and runtime == "enroot" else IMAGE


@pytest.mark.xdist_group("nvidia")
@either_runtime
def test_ranks_run_in_the_image_with_their_data_and_variables_and_a_failed_one_is_named_and_resumes(lab, bed, runtime):
    files.write(str(bed.path("/srv/shared/public/base.txt")), b"in-place ")
    lab.cluster(bed.slurm(container=runtime), bed.connection)
    lab.write("d.txt", "staged ")
    data = {"d": "../../d.txt", "base": {"source": "/srv/shared/public/base.txt", "in_place": True}}
    command = """cat {{ data.d }} {{ data.base }} /etc/image-name; echo " $RANK/$WORLD_SIZE $TEXT ${PWD##*/}"
        touch {{ output_dir }}/step-1; [[ $RANK != 3 || $TRAINFLOW_RESUME_FROM ]] || kill -9 $$"""
    keys = {"data": data, "env": {"TEXT": TEXT}, "checkpoints": {"pattern": "step-{step}"}}

    record = lab.train(
        command=command, image=image_for(runtime), resources={"nodes": 2, "processes_per_node": 2}, **keys
    )

    assert [(each.cause, each.failed_rank) for each in record.attempts] == [("killed", 3), ("completed", None)], (
        record.error
    )
    assert lab.output(rank=2).endswith(f"staged in-place python 2/4 {TEXT} code\n")
    findings = {each.label: each.level for each in examine(lab.run.config.cluster, lab.credentials)}
    assert findings["container"] == "ok"


@pytest.mark.xdist_group("nvidia")
@either_runtime
def test_an_environment_is_built_on_the_images_python(lab, bed, runtime):
    lab.cluster(bed.slurm(container={"runtime": runtime, "binds": uv_mounts()}), bed.connection)

    record = lab.train(
        **model(lab, image=image_for(runtime), resources={"nodes": 2}, command="cat /etc/image-name; python train.py")
    )

    assert record.environment.packages == {"greeting": "1"}, record.error
    assert lab.output().count(f"pythonversion 1 in {record.environment.path}\n") == 2


@pytest.mark.xdist_group("nvidia")
@pytest.mark.soak
def test_under_pyxis_a_command_that_starts_its_own_ranks_is_not_told_that_it_is_one_and_the_job_knows_its_end(lab, bed):
    lab.cluster(bed.slurm(container="pyxis", slurm={"partition": "short"}), bed.connection)
    command = 'echo "rank=${RANK-none}"; trap "echo warned; exit 0" TERM; sleep 100 & wait'

    record = lab.train(command=command, image=IMAGE, launcher="nodes", recovery={"grace": "55s", "restarts": 0})

    assert lab.output(rank=0).split()[:1] == ["rank=none"]
    assert ("warned" in lab.output(), record.seconds < 58) == (True, True)


@pytest.mark.xdist_group("nvidia")
def test_an_image_that_pyxis_cannot_get_fails_the_run_with_its_message(lab, bed):
    lab.cluster(bed.slurm(container="pyxis"), bed.connection)
    record = lab.train(command="true", image="/images/not-there.sqsh", recovery={"restarts": 0})
    assert (record.state, "pyxis: failed to" in record.error) == ("failed", True)


def test_a_slurm_without_pyxis_is_found_before_the_queue(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(container="pyxis"), slurm_bed.connection)
    with pytest.raises(TrainflowError, match="this Slurm has no Pyxis"):
        lab.stage(command="true", image="ubuntu")


@pytest.mark.parametrize(
    ("image", "given"),
    [
        ("registry.example/team/pytorch:25.06-py3", "'--container-image=registry.example#team/pytorch:25.06-py3'"),
        ("docker://registry:5000/pytorch", "'--container-image=registry:5000#pytorch'"),
        ("team/pytorch:2.1", "--container-image=team/pytorch:2.1"),
        ("/images/a.b/$(id).sqsh", "'--container-image=/images/a.b/$(id).sqsh'"),
    ],
)
def test_an_image_is_named_as_every_enroot_reads_it(lab, image, given):
    lab.cluster({"type": "slurm", "root": "/r", "container": {"runtime": "pyxis", "binds": ["/a", "/b:/c:ro"]}})
    script = plan(rehearsal(lab.resolve(command="true", image=image))).files["job.sbatch"]
    assert f" {given} --container-mounts=/r:/r,/a:/a,/b:/c:ro " in script


@pytest.mark.parametrize(
    ("cluster", "keys", "said"),
    [
        ({"container": "pyxis"}, {"image": "/a.sif"}, "needs the absolute path of a squashfs file"),
        ({"container": "enroot"}, {"image": "team/pytorch:1"}, "run 'enroot import'"),
        ({"container": "pyxis", "root": "/a,b"}, {}, "cannot mount '/a,b'"),
        ({"container": "pyxis"}, {"launcher": "srun"}, "write 'launcher: mpi'"),
        ({"container": "pyxis", "type": "ssh", "hosts": "a"}, {}, "write 'container: enroot'"),
    ],
)
def test_what_these_tools_cannot_do_is_refused_in_the_file(lab, cluster, keys, said):
    lab.cluster({"type": "slurm", "root": "/r", **cluster})
    with pytest.raises(ConfigError, match=said):
        lab.resolve(**{"command": "true", "image": "/a.sqsh", **keys})
