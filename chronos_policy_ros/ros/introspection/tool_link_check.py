"""Collection of the poses with which a controller's tool link is checked."""

from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.execution.controllers.lifecycle import NodeName
from chronos_policy_ros.execution.controllers.tool_link import ToolLinkComparison
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import StreamSubscription
from chronos_policy_ros.ros.introspection.service_calls import fetch_parameters
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.sensors.tf import TfStream

# CRISP's pose broadcaster names a URDF link. The `pose_name` of ros2_controllers' is no link.
_BROADCASTER_LINK_PARAMETER = "end_effector_frame"


def find_tool_link_error(
    connection: NodeHandle, driven_link: str, frame_id: str, state: Stream
) -> str | None:
    """Return why `state` may not measure `driven_link` in `frame_id`, or None.

    Unless the names are equal, this blocks until the poses match, or for 2 s.
    """
    comparison = ToolLinkComparison(driven_link, _find_measured_link(connection, state))
    tf_topic = state.topic if isinstance(state, TfStream) else "/tf"
    if comparison.has_match() or not connection.node.get_publishers_info_by_topic(tf_topic):
        return comparison.find_error()
    driven = TfStream.model_construct(
        type="tf", topic=tf_topic, frame=frame_id, child_frame=driven_link, stamp="arrival"
    )
    inputs = [
        (StreamReader("pose", stream), StreamSubscription(connection, stream), poses)
        for stream, poses in ((driven, comparison.driven_poses), (state, comparison.measured_poses))
    ]

    def update_comparison() -> bool:
        for reader, subscription, poses in inputs:
            for data, arrival_ns, topic in subscription.take():
                sample = reader.read_serialized(data, arrival_ns, topic)
                if sample and reader.health.frame == frame_id:
                    poses.append(sample.value)
        return comparison.has_match()

    try:
        wait_until(update_comparison)
    finally:
        for _, subscription, _ in inputs:
            for part in subscription.subscriptions:
                connection.node.destroy_subscription(part.subscription)
    return comparison.find_error()


def _find_measured_link(connection: NodeHandle, state: Stream) -> str | None:
    if isinstance(state, TfStream):
        return state.child_frame
    for publisher in connection.node.get_publishers_info_by_topic(state.topic):
        node = NodeName(publisher.node_name, publisher.node_namespace)
        parameters = fetch_parameters(connection, node, [_BROADCASTER_LINK_PARAMETER])
        if link := parameters.get(_BROADCASTER_LINK_PARAMETER):
            return str(link)
    return None
