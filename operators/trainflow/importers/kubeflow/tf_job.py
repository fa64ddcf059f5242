"""A TFJob. Each replica is a node, and has its role in TF_CONFIG."""

from trainflow.importers.draft import Draft
from trainflow.importers.kubeflow.jobs import Role, open_job, read_roles, total
from trainflow.importers.kubernetes.amounts import set_resources
from trainflow.importers.manifest import Fields

_GIVEN = {"TF_CONFIG": ""}
_ROLES = {"Chief": "chief", "Master": "chief", "Worker": "worker", "PS": "ps", "Evaluator": "evaluator"}


def fits(document: Fields) -> bool:
    return document.table.get("kind") == "TFJob"


def convert(document: Fields, draft: Draft) -> None:
    spec = open_job(document, draft)
    roles = read_roles(spec, "tfReplicaSpecs", list(_ROLES), "tensorflow", draft)
    counts = {role.name: role.replicas for role in roles}
    for names in (("Chief", "Master"), ("Evaluator",)):
        if total(*(counts.get(name, 0) for name in names)) not in (0, 1):
            raise spec.error("tfReplicaSpecs", f"there can be one {' or '.join(names)} at most; remove the others")
    line, nodes = spec.line("tfReplicaSpecs"), total(*counts.values())
    draft.set("resources.nodes", nodes, line)
    if nodes != 1:  # The operator gives a single pod no TF_CONFIG.
        draft.set("launcher.type", "tensorflow", line)
        draft.set("launcher.chief", bool(counts.keys() & {"Chief", "Master"}) or None, line)
        draft.set("launcher.parameter_servers", counts.get("PS"), line)
        draft.set("launcher.evaluator", "Evaluator" in counts or None, line)
    if "Master" in counts:
        draft.note(line, "in TF_CONFIG, the Master is now the chief")
    if "PS" not in counts and nodes != 1:
        draft.note(line, "the job now ends when every replica has exited 0, and not with the first")
    main = next((role for role in roles if role.name == "Worker"), roles[0])
    main.pod.container.required("image")
    main.pod.carry_over(_GIVEN)
    main.pod.add_to_container(resources=set_resources(main.pod.resources, draft))
    for role in roles:
        if role is not main:
            role.pod.share_with(main.pod, f"all pods now get the {main.name}'s", "command", "args")
    draft.set("command", _command(roles), main.pod.line)


def _command(roles: list[Role]) -> str:
    scripts = {_ROLES[role.name]: role.pod.script(_GIVEN) for role in roles}
    if len(set(scripts.values())) == 1:
        return scripts.popitem()[1]
    cases = "".join(f"  {role}) {script} ;;\n" for role, script in scripts.items())
    return f"case $TRAINFLOW_ROLE in\n{cases}esac\n"
