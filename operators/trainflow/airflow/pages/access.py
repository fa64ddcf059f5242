"""Who may do what with a run. Airflow's auth manager decides, by the run's DAG."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import get_user
from airflow.models.dag import DagModel
from fastapi import Depends, HTTPException

_NEEDS: dict[str, list[tuple[Any, DagAccessEntity]]] = {
    "see the runs": [("GET", DagAccessEntity.RUN)],
    "read the logs": [("GET", DagAccessEntity.TASK_LOGS)],
    "read the code": [("GET", DagAccessEntity.CODE)],
    "start runs": [("POST", DagAccessEntity.RUN)],
    "cancel runs": [("PUT", DagAccessEntity.RUN)],
    "approve runs": [("PUT", DagAccessEntity.HITL_DETAIL)],
    "promote runs": [("PUT", DagAccessEntity.RUN), ("PUT", DagAccessEntity.HITL_DETAIL)],
}


@dataclass
class Visitor:
    user: BaseUser
    _answers: dict[tuple[str, str], bool] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.user.get_name()

    def may(self, what: str, dag_id: str) -> bool:
        if (what, dag_id) not in self._answers:
            details, ask = (
                DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id)),
                get_auth_manager().is_authorized_dag,
            )
            allowed = (
                ask(method=method, access_entity=entity, details=details, user=self.user)
                for method, entity in _NEEDS[what]
            )
            self._answers[what, dag_id] = all(allowed)
        return self._answers[what, dag_id]

    def require(self, what: str, dag_id: str) -> None:
        if not self.may(what, dag_id):
            raise HTTPException(403, f"You may not {what} of {dag_id}. An administrator of Airflow can allow that.")


def _visitor(user: Annotated[BaseUser, Depends(get_user)]) -> Visitor:
    return Visitor(user)


Visiting = Annotated[Visitor, Depends(_visitor)]
