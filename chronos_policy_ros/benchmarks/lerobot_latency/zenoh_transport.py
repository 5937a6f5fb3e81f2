"""LeRobot's asynchronous server and client (release 0.7 or newer), for `bench loop`.

The control loop is that of `lerobot-rollout`, without its processors and its recording.
"""

import time
from typing import Any

from lerobot.inference import FeatureSpec, RemoteInferenceConfig
from lerobot.inference.dispatch import dispatch_tick
from lerobot.remote_inference import (
    ExecutionConfig,
    ModelConfig,
    RemoteClient,
    RemoteInferenceEngine,
    ServerConfig,
)
from lerobot.scripts import lerobot_policy_server
from lerobot.transport import ZenohConfig
from lerobot.utils.action_interpolator import ActionInterpolator
from lerobot.utils.cycle_timer import CycleTimer

from chronos_policy_ros.benchmarks.lerobot_latency.peer import STATE, BridgeClient, PeerConfig

_NAME = "bench"


def serve(setup: PeerConfig) -> None:
    def make_vector_feature(key: str, names: Any) -> Any:
        return FeatureSpec(key, (len(names),), "float32", names=names, semantics=_NAME)

    cameras = [
        FeatureSpec(key, shape, "uint8", "rgb", semantics=_NAME)
        for key, shape in setup.cameras.items()
    ]
    config = ServerConfig(
        deployment=_NAME,
        model=ModelConfig(setup.checkpoint, device="cpu"),
        execution=ExecutionConfig(action_fps=setup.rate_hz, n_action_steps=setup.horizon),
        zenoh=ZenohConfig(listen_endpoints=[f"tcp/127.0.0.1:{setup.port}"]),
        semantics=_NAME,
        features=[make_vector_feature(STATE, setup.state), *cameras],
        action_feature=make_vector_feature("action", setup.actions),
    )
    lerobot_policy_server.serve.__wrapped__(config)


def run_client(setup: PeerConfig, feed: BridgeClient) -> None:
    config = RemoteInferenceConfig(
        endpoint=f"tcp/127.0.0.1:{setup.port}",
        deployment=_NAME,
        semantics=_NAME,
        refill_seconds=setup.refill_steps / setup.rate_hz,
    )
    feed.read()
    client = RemoteClient.connect(config)
    client.admit(
        features=client.capabilities.features,
        action_feature=client.capabilities.action_feature,
        semantics=_NAME,
        action_interval=1 / setup.rate_hz,
        mode=config.mode,
    )
    engine = RemoteInferenceEngine(client, config, task=setup.prompt)
    engine.start()
    engine.resume()
    sources_ns: dict[float, tuple[int, int]] = {}

    def send(action: Any) -> None:
        feed.send_action(action.numpy(), *sources_ns[engine.runtime.current.capture_time])

    timer, interpolator = CycleTimer(setup.rate_hz, 1, records_data=False), ActionInterpolator(1)
    while not engine.failed:
        timer.tick(new_cycle=interpolator.needs_new_action())
        observation, read_s = feed.read(), time.monotonic()
        sources_ns[read_s] = feed.capture_ns, time.time_ns()
        engine.submit_observation(observation, read_s)
        dispatch_tick(engine, interpolator, send=send, timer=timer)
        timer.wait()
