"""From the name that --policy gives to the algorithm's class."""

from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter

from dt_cnt import config
from dt_cnt.algos.actor_critic import ActorCritic
from dt_cnt.algos.base import Algorithm
from dt_cnt.algos.chunked import ChunkedBc, ChunkedDt
from dt_cnt.algos.cql import Cql
from dt_cnt.algos.dqn import DeepQLearning
from dt_cnt.algos.dt import Bc, Dt
from dt_cnt.algos.fqi import Fqi
from dt_cnt.algos.iql import Iql
from dt_cnt.algos.td3bc import Td3Bc
from dt_cnt.engine import plugins
from dt_cnt.errors import UserError
from dt_cnt.settings import algorithms

CLASSES: dict[str, type[Algorithm]] = {
    "dt": Dt,
    "bc": Bc,
    "chunked-dt": ChunkedDt,
    "chunked-bc": ChunkedBc,
    "dqn": DeepQLearning,
    "cql": Cql,
    "iql": Iql,
    "td3bc": Td3Bc,
    "fqi": Fqi,
    "critic": ActorCritic,
}


def algorithm_class(policy: Any) -> type[Algorithm]:
    """Take a built-in name, a plugin's MODULE:CLASS, or the class itself."""
    algorithm = policy
    if isinstance(policy, str):
        algorithm = CLASSES.get(policy) or plugins.find(policy)
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise UserError(f"--policy {policy} is no subclass of dt_cnt.Algorithm.")
    if missing := sorted(algorithm.__abstractmethods__):
        raise UserError(f"--policy {policy} must define {'() and '.join(missing)}().")
    return algorithm


def validated_settings(algorithm_type: type[Algorithm], policy: str, values: dict[str, Any]) -> Any:
    """Return the algorithm's `Settings`, or refuse the values."""
    section, schema = algorithms.section_of(policy), algorithm_type.Settings
    known = [f.name for f in fields(schema)] if is_dataclass(schema) else schema.model_fields
    config.check_names((f"{section}.{k}" for k in values), (f"{section}.{k}" for k in known))
    with config.naming_bad_values(section):
        return TypeAdapter(schema).validate_python(values)
