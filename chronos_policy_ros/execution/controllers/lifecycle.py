"""Selection of the active controller among a topic's subscribers. Inactive ones subscribe too."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from chronos_policy_ros.errors import ChronosError


class NodeName(NamedTuple):
    name: str
    namespace: str = "/"

    def __str__(self) -> str:
        return f"{self.namespace.rstrip('/')}/{self.name}"


class ControllerState(NamedTuple):
    """One entry of a controller manager's list."""

    state: str
    plugin: str = ""
    chained: bool = False

    @property
    def accepts_commands(self) -> bool:
        return self.state == "active" and not self.chained

    def __str__(self) -> str:
        if self.state == "active" and self.chained:
            return "chained to another controller"
        return self.state


def find_manager_services(
    node: NodeName, managers: Mapping[str, NodeName], nodes: Sequence[NodeName]
) -> list[str]:
    """Return the services in `managers` that may list `node`. `nodes` is the whole graph.

    A controller is in its manager's namespace unless it is remapped. Another robot's manager may
    list a controller of the same name, whose node is then in that manager's namespace.
    """
    local = [name for name, manager in managers.items() if manager.namespace == node.namespace]
    if local:
        return local
    return [name for name, m in managers.items() if NodeName(node.name, m.namespace) not in nodes]


def select_active_controllers(
    subscribers: Sequence[NodeName],
    states: Mapping[NodeName, ControllerState],
    name: str | None = None,
) -> list[NodeName]:
    """Return the `subscribers` that will execute a command. `name` is `controller.name`."""
    named = [node for node in subscribers if name and str(node).endswith(f"/{name}")]
    candidates = named or list(subscribers)
    managed = [node for node in candidates if node in states]
    if not managed:
        return candidates
    active = [node for node in managed if states[node].accepts_commands]
    if not active:
        summary = ", and ".join(f"{node} is {states[node]}" for node in managed)
        raise ChronosError(
            f"{summary}. Activate the controller with `ros2 control switch_controllers`."
        )
    return active
