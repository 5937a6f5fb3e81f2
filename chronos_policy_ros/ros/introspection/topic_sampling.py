"""The live inputs of `chronos init`: sampled messages, and the subscribers of joint topics."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.inputs import CommandSubscriber
from chronos_policy_ros.autoconfig.sampling import TopicSampler
from chronos_policy_ros.config.streams import TopicMessages, TopicSource
from chronos_policy_ros.execution.controllers.lifecycle import NodeName
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, subscribe_to_source
from chronos_policy_ros.ros.introspection.controller_manager import ControllerManagers
from chronos_policy_ros.ros.introspection.graph import DISCOVERY_S, get_command_subscribers
from chronos_policy_ros.ros.introspection.service_calls import fetch_parameters, get_published_types
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE, TRAJECTORY

_MAX_SAMPLING_S = 4 * DISCOVERY_S


def sample_live_topics(connection: NodeHandle) -> tuple[dict[str, str], dict[str, TopicMessages]]:
    """Return each topic's type, and a sample of the messages from which a robot file is drafted.

    DDS may discover a driver seconds late, so sampling continues for `DISCOVERY_S` after each new
    topic, and longer while nothing has arrived. Only the node's namespace and TF are sampled.
    """
    time.sleep(DISCOVERY_S)
    sampler, has_received = TopicSampler(), False
    types: dict[str, str] = {}
    subscriptions: dict[str, PollingSubscription] = {}
    last_topic_s = start_s = time.monotonic()
    while time.monotonic() < start_s + _MAX_SAMPLING_S:
        if has_received and time.monotonic() > last_topic_s + DISCOVERY_S:
            break
        for topic, type_name in _get_namespace_topics(connection).items():
            types.setdefault(topic, type_name)
            if topic in subscriptions or not sampler.is_sampled(topic, type_name):
                continue
            # The subscription's durability must match that of the publishers.
            if connection.node.count_publishers(topic):
                source = TopicSource(topic, type_name, _is_latched(connection, topic))
                before_s = time.monotonic()
                subscriptions[topic] = subscribe_to_source(connection, source)
                last_topic_s = time.monotonic()
                # Subscribing may build a missing message package, which is not sampling time.
                start_s += last_topic_s - before_s
        time.sleep(0.1)
        for topic, subscription in subscriptions.items():
            for data, arrival_ns in subscription.take():
                deserialize = partial(serialization.deserialize, data, types[topic])
                sampler.add_message(topic, types[topic], arrival_ns, deserialize)
                has_received = True
    samples = {topic: sampler.get_messages(topic, types[topic]) for topic in sorted(subscriptions)}
    return dict(sorted(types.items())), {t: s for t, s in samples.items() if s.messages}


def _get_namespace_topics(connection: NodeHandle) -> dict[str, str]:
    return {
        topic: type_names[0]
        for topic, type_names in connection.node.get_topic_names_and_types()
        if topic.startswith(connection.resolve_name("")) or topic in ("/tf", "/tf_static")
    }


def _is_latched(connection: NodeHandle, topic: str) -> bool:
    profiles = [p.qos_profile for p in connection.node.get_publishers_info_by_topic(topic)]
    return all(
        qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
        and qos.reliability == ReliabilityPolicy.RELIABLE
        for qos in profiles
    )


def query_command_subscribers(
    connection: NodeHandle, types: Mapping[str, str]
) -> dict[str, CommandSubscriber]:
    """Describe the subscribers of each topic in `types` that may carry joint commands."""
    managers, subscribers = ControllerManagers(connection), {}
    for topic, type_name in types.items():
        if type_name not in (FLOAT_ARRAY, TRAJECTORY, JOINT_STATE):
            continue
        nodes = [
            NodeName(endpoint.node_name, endpoint.node_namespace)
            for endpoint in get_command_subscribers(connection, topic)
            # This node republishes measured states, and so resembles a driver.
            if not endpoint.node_name.startswith("joint_state_publisher")
        ]
        if not nodes:
            continue
        if type_name == JOINT_STATE:
            published = (name for node in nodes for name in get_published_types(connection, node))
            subscribers[topic] = CommandSubscriber(published_topics=frozenset(published))
            continue
        states = managers.fetch_states(nodes)
        parameters: dict[str, Any] = {}
        for node in sorted(nodes, key=lambda node: node in states):
            parameters |= fetch_parameters(connection, node, ("joints", "interface_name"))
        joints = parameters.get("joints")
        subscribers[topic] = CommandSubscriber(
            tuple(joints) if isinstance(joints, list) else (),
            is_active=not states or any(state.accepts_commands for state in states.values()),
            accepts_positions=(parameters.get("interface_name") or "position") == "position",
        )
    return subscribers
