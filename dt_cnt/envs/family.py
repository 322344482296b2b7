"""What differs between training on Atari and on Gymnasium: the data, and its environment.

envs/atari/datasets.py and envs/gym/datasets.py each define one family, and training/task.py does
all the rest for both.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from dt_cnt.config import Overlay
from dt_cnt.data.store import Store
from dt_cnt.envs.spec import EnvSpec
from dt_cnt.settings.rl import RlSettings

if TYPE_CHECKING:
    from dt_cnt.engine.experiment import Experiment

S = TypeVar("S", bound=RlSettings)
BUILTIN = "builtin"  # the value of --data that asks for a recording of a scripted policy


class FoundData(NamedTuple):
    """What choosing a preset takes. It is known before any data is recorded or imported."""

    location: Overlay  # the settings that name the game or environment, and the absolute paths
    title: str  # the start of the run folder's name
    preset: str  # the user's, or else the one that suits this data
    defaults: Overlay = {}  # of other settings, for this data
    has_rewards: bool = True
    is_logs: bool = False  # a table that has rewards and names no environment
    has_cameras: bool = False


class LoadedData(NamedTuple):
    store: Store
    env_spec: EnvSpec
    facts: dict[str, Any]  # for config.json, beside those of every store
    headline: dict[str, Any]  # the first keys of result.json
    named_env: str | None = None  # --env, which alone may import a module


class Family(ABC, Generic[S]):
    schema: type[S]
    continuous: bool | None = None  # whether actions are continuous; None if the data decides

    @abstractmethod
    def find(self, user: Overlay) -> FoundData:
        """Locate the data that the user's settings name. Nothing is written."""

    @abstractmethod
    def check(self, settings: S) -> None:
        """Refuse settings that cannot work in this family, whatever the data."""

    @abstractmethod
    def load(self, experiment: "Experiment[S]") -> LoadedData:
        """Open the store, after recording or importing it if it does not exist yet."""

    @abstractmethod
    def data_name(self, experiment: "Experiment[S]") -> str:
        """Name the data in messages."""

    @abstractmethod
    def data_key(self, settings: S) -> Hashable:
        """Return a value that is equal for runs that can share one `load`."""

    def env_modules(self, settings: S, given: Iterable[str]) -> list[str] | None:
        """Return the user's modules that define the environment, or None if that is unknown."""
        return []
